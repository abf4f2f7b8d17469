"""Lays a conversation out with the tokenizer's chat template, and finds the answers in the text.

Each answer is rendered after the prompt that the model would get when it generates that answer.
Answers share a document for as long as each prompt continues the text before it.
"""

import os
import re
from collections import Counter
from typing import Any, NamedTuple

from . import InputError
from .forms import Chat
from .messages import REASONING_KEYS, Message

MAX_MESSAGES = 2048  # The template runs on all that precedes each answer.
PROBE = "zeropar-probe-7f3a"  # It stands in for content, to show what a template does with it.
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
THOUGHT = re.compile(r"\A\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)


class Document(NamedTuple):
    text: str
    trained: list[tuple[int, int]]  # These ranges of characters ascend, and the last ends the text.
    continues: bool = False  # An earlier document holds the conversation's earlier answers.


def thought_start(asked: str) -> int:
    """Where the <think> that ends a prompt starts, or the prompt's length if it has none."""
    opening = OPEN_THOUGHT.search(asked, len(asked) - 64)
    return opening.start() if opening else len(asked)


def answer_start(asked: str, text: str) -> int:
    shared, thought = len(os.path.commonprefix([asked, text])), thought_start(asked)
    # An answer that merely starts with a < too does not share the prompt's <think>.
    return min(shared, thought) if shared < thought + len("<think>") else shared


class Template:
    def __init__(self, tokenizer: Any, notes: Counter[str]) -> None:
        self.tokenizer, self.notes = tokenizer, notes
        self.control_tokens = tuple(filter(str.strip, tokenizer.get_added_vocab()))

    def render(self, chat: Chat, messages: list[Message], asks: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=asks, **chat.template_arguments
            )
            text.encode()  # JSON can spell half of a character, also in a tool's arguments.
        except Exception as error:  # A template is a program.
            raise InputError(f"the chat template failed: {error}") from None
        return text

    def documents(self, chat: Chat) -> list[Document]:
        if not self.tokenizer.chat_template:
            raise InputError(
                f"a conversation needs a chat template, and {self.tokenizer.name_or_path} has "
                "none; use the tokenizer of a chat model, or add chat_template.jinja to its folder"
            )
        if len(chat.messages) > MAX_MESSAGES:
            raise InputError(f"a conversation may have at most {MAX_MESSAGES} messages")
        documents: list[Document] = []
        done = 0  # So many messages are in the documents.
        for turn, message in enumerate(chat.messages):
            is_trained = message["role"] == "assistant" and message.get("weight", 1)
            if not is_trained or turn < chat.first_answer:
                continue
            if turn == 0:
                self.notes["answers are not trained, because nothing comes before them"] += 1
                continue
            asked = self.render(chat, chat.messages[:turn], asks=True)
            self.check_prompt(chat, range(done, turn), asked)
            text = self.answered(chat, turn, asked)
            start = answer_start(asked, text)
            self.check_answer(chat, turn, text[start:])
            self.check_tools(chat, done, turn)
            if not message["content"].strip() and "tool_calls" not in message:
                self.notes["answers are empty, and train only the end token"] += 1
            earlier = self.continued(documents[-1], text[:start]) if documents else []
            if earlier:
                documents.pop()
            documents.append(Document(text, [*earlier, (start, len(text))], bool(documents)))
            done = turn + 1
        if not documents:
            self.notes["conversations are left out, because they have no answer to train"] += 1
        elif done < len(chat.messages):
            self.notes["conversations lose the messages after their last answer"] += 1
        if len(documents) > 1:
            self.notes[
                "conversations make several documents, because the template rewrites earlier turns"
            ] += 1
        return documents

    def continued(self, document: Document, prompt: str) -> list[tuple[int, int]]:
        """The document's ranges within `prompt`, if that has all its text and its end token."""
        text = document.text.rstrip()
        # Phi's template adds an EOS after the end token of the last turn only.
        for kept in (text, text.removesuffix(self.tokenizer.eos_token or "").rstrip()):
            if prompt.startswith(kept) and kept.endswith(self.control_tokens):
                return [*document.trained[:-1], (document.trained[-1][0], len(kept))]
        return []

    def answered(self, chat: Chat, turn: int, asked: str) -> str:
        """The text through this turn, with its reasoning."""
        before, message = chat.messages[:turn], chat.messages[turn]
        text = self.render(chat, [*before, message])
        if not text.startswith(asked):
            text = self.after_prompt(chat, turn, asked, text)
        # An early template of Llama 3.1 opens the next answer even if it is not asked to.
        _, end, header = asked.rpartition(self.tokenizer.eos_token or PROBE)
        if end and header.strip() and text.endswith(end + header):
            text = text.removesuffix(header)
        start = thought_start(asked)
        opening = asked[start:]
        inline = THOUGHT.match(message["content"])
        thought = (inline[1] if inline else message.get(REASONING_KEYS[0], "")).strip()
        if thought in text[start:] or not (inline or opening) or not text.startswith(asked[:start]):
            return text
        # DeepSeek's template removes the reasoning even from the turn that is being trained.
        return f"{asked[:start]}<think>\n{thought}\n</think>\n\n{text[start:].lstrip()}"

    def after_prompt(self, chat: Chat, turn: int, asked: str, text: str) -> str:
        """For a template that gives an answer another start than it gives the question."""
        before = chat.messages[:turn]
        if text.startswith(os.path.commonprefix([asked, self.render(chat, before)])):
            return text  # Only the opening of the answer differs, as by <think>.
        # Mistral's template shows the system prompt only while the last turn is the user's.
        probed = self.render(chat, [*before, {"role": "assistant", "content": PROBE}])
        context, anchor = os.path.commonprefix([probed, text]), OPEN_THOUGHT.sub("", asked)[-7:]
        if anchor not in context:
            raise InputError("the chat template's answer does not continue its prompt")
        return asked[: asked.rindex(anchor)] + text[context.rindex(anchor) :]

    def shows_content(self, chat: Chat, index: int, end: int, text: str, asks: bool) -> bool:
        """Whether `text`, which ends the first `end` messages, has this one's, in any spelling."""
        if chat.messages[index]["content"].strip() in text:
            return True
        messages = chat.messages[:end]
        messages[index] = {**messages[index], "content": PROBE}
        return PROBE in self.render(chat, messages, asks)

    def check_prompt(self, chat: Chat, unseen: range, asked: str) -> None:
        for index in unseen:
            message = chat.messages[index]
            if not self.shows_content(chat, index, unseen.stop, asked, asks=True):
                raise InputError(
                    f"the chat template leaves out message {index + 1}, of the role "
                    f"{message['role']}"
                )

    def check_answer(self, chat: Chat, turn: int, answer: str) -> None:
        message = chat.messages[turn]
        if not self.shows_content(chat, turn, turn + 1, answer, asks=False):
            raise InputError(f"the chat template leaves out the content of message {turn + 1}")
        if message.get(REASONING_KEYS[0], "").strip() not in answer:
            raise InputError(
                f"the chat template leaves out the reasoning of message {turn + 1}; put it in "
                "the content, or name its field with --ignore"
            )
        if message["content"].count("</think>") > 1 and message["content"].strip() not in answer:
            raise InputError(
                f"the chat template cannot keep the two </think> of message {turn + 1}"
            )

    def check_tools(self, chat: Chat, done: int, turn: int) -> None:
        """A tool's name may be in the text anyway, so each gets one that is nowhere else."""
        causes: dict[str, str] = {}

        def renamed(items: list[dict[str, Any]], cause: str) -> list[dict[str, Any]]:
            copies = []
            for item in items:
                name = f"{PROBE}-{len(causes)}-"
                causes[name] = cause
                copies.append({**item, "function": {**item["function"], "name": name}})
            return copies

        arguments, messages = dict(chat.template_arguments), chat.messages[: turn + 1]
        if "tools" in arguments and done == 0:
            arguments["tools"] = renamed(arguments["tools"], '"tools" (see --ignore)')
        for index in range(done, turn + 1):
            if calls := messages[index].get("tool_calls"):
                calls = renamed(calls, f"the tool calls of message {index + 1}")
                messages[index] = {**messages[index], "tool_calls": calls}
        text = self.render(Chat(messages, arguments), messages) if causes else ""
        for name, cause in causes.items():
            if name not in text:
                raise InputError(
                    f"the chat template leaves out {cause}; use a model that calls tools"
                )
