"""Finds which form of data a record has, and gives the same example for every form."""

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from . import InputError
from .fields import Fields, list_of, text_of
from .messages import Message, MessageReader
from .records import nested

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "instruction", "question")
ANSWER_KEYS = ("answer", "completion", "output", "response")
INPUT_KEYS = ("input", "context")
SYSTEM_KEYS = ("system", "system_prompt")
# An example without one of these would teach something else, so they are never just left out.
CONTENT_KEYS = {
    *(CONVERSATION_KEYS + PROMPT_KEYS + ANSWER_KEYS + INPUT_KEYS + SYSTEM_KEYS),
    *("chosen", "rejected", "history", "tools", "image", "images", "audio", "video"),
}


@dataclass
class Text:
    text: str
    prompt: str | None = None  # It is the start of the text, and is masked.


@dataclass
class Chat:
    messages: list[Message]
    template_arguments: dict[str, Any] = field(default_factory=dict)
    first_answer: int = 0  # Answers before this message are only context.


@dataclass
class Choices:
    """What the user said about the records."""

    chat: bool
    text_key: str | None
    prompt_key: str | None
    answer_key: str | None
    ignored: list[str]


def with_prompt(ending: list[Message], asked: list[Message], prompt_is_text: bool) -> list[Message]:
    """An answer may be a whole conversation, of which the prompt is then only a copy."""
    if ending[: len(asked)] == asked:
        return ending
    if not prompt_is_text or not ending or ending[0]["role"] not in ("system", "user"):
        return asked + ending
    words = set(asked[0]["content"].split())
    questions = (set(turn["content"].split()) for turn in ending if turn["role"] == "user")
    if not any(question <= words or words <= question for question in questions):
        raise InputError("the answer is a conversation that does not have the prompt beside it")
    return ending


class FormReader:
    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.left_out: Counter[str] = Counter()  # It counts the unread fields by their names.
        self.reader = MessageReader(choices.ignored, self.left_out)

    def examples(self, record: dict[str, Any]) -> list[Text | Chat]:
        """One example, or a chosen and a rejected one."""
        choices = self.choices
        fields = Fields(record, choices.ignored)
        prompts = (choices.prompt_key,) if choices.prompt_key else PROMPT_KEYS
        answers = (choices.answer_key,) if choices.answer_key else ANSWER_KEYS
        if fields.has("instruction") and fields.find(*answers) == "output" and len(prompts) > 1:
            prompts = ("instruction",)  # Beside Alpaca's fields, a prompt often has the answer too.
        has_pair = bool(fields.find(*prompts) and fields.find(*answers))
        named_pair = has_pair and (choices.prompt_key or choices.answer_key)
        if fields.has("text") and not (named_pair or choices.chat or prompts == ("instruction",)):
            # A question and an answer beside a text are usually about it.
            has_pair = has_pair and "prompt" in record and fields.has("prompt", *answers)
        examples: list[Text | Chat]
        if fields.find(choices.text_key) and not named_pair:
            examples = [self.text(fields)]
        elif (fields.has("chosen") or fields.has("rejected")) and not named_pair:
            examples = self.preference(fields, prompts)
        elif fields.has(*CONVERSATION_KEYS) and not named_pair:
            examples = [self.chat(fields, self.conversation(fields))]
        elif has_pair:
            examples = self.answered(fields, prompts, [fields.find(*answers) or ""])
        elif fields.find(*CONVERSATION_KEYS) and not fields.has("text"):
            examples = [Chat([])]
        elif fields.find(choices.text_key or "text"):
            examples = [self.text(fields)]
        else:
            missing = answers[0] if fields.find(*prompts) else prompts[0]
            if not fields.find(*prompts, *answers):
                missing = f'{choices.text_key or "text"}", "messages" or "{prompts[0]}'
            raise InputError(
                f'no "{missing}" among {fields.names!r:.300}; '
                "see --text-key, --prompt-key and --answer-key"
            )
        self.account_for(fields, examples[0])
        return examples

    def text(self, fields: Fields) -> Text:
        if self.choices.chat:
            raise InputError("this is plain text, but --chat needs conversations or pairs")
        return Text(fields.take_text(self.choices.text_key or "text"))

    def conversation(self, fields: Fields) -> list[Message]:
        key = fields.find(*CONVERSATION_KEYS) or ""
        return self.reader.messages(fields.take(key), key)

    def preference(self, fields: Fields, prompts: tuple[str, ...]) -> list[Text | Chat]:
        for key in ("chosen", "rejected"):
            if not fields.find(key):
                raise InputError(f'no "{key}" among {fields.names!r:.300}')
        return self.answered(
            fields, prompts + CONVERSATION_KEYS + INPUT_KEYS, ["chosen", "rejected"]
        )

    def answered(
        self, fields: Fields, prompts: tuple[str, ...], answer_keys: list[str]
    ) -> list[Text | Chat]:
        """A prompt with each of its answers. Each is text, or messages."""
        prompt_key = fields.find(*prompts) or ""
        prompt = fields.take(prompt_key)
        answers = {key: fields.take(key) for key in answer_keys}
        is_alpaca = prompt_key.lower() == "instruction"
        if prompt_key in CONVERSATION_KEYS:
            prompt = nested(prompt, f'"{prompt_key}"')
        elif isinstance(prompt, str):
            given = fields.take_text(*INPUT_KEYS)
            if is_alpaca or given not in prompt:
                prompt = "\n\n".join(filter(None, [prompt, given]))
        has_messages = any(isinstance(value, list | dict) for value in [prompt, *answers.values()])
        if self.choices.chat or has_messages or (is_alpaca and not self.choices.prompt_key):
            asked = [] if prompt is None else self.reader.turns(prompt, prompt_key, "user")
            endings = [
                self.reader.turns(answer, key, "assistant") for key, answer in answers.items()
            ]
            return self.chats(fields, asked, endings, prompt_is_text=isinstance(prompt, str))

        texts = [text_of(answer, key) for key, answer in answers.items()]
        if prompt is None:  # Both texts start with it.
            prompt = os.path.commonprefix(texts).removesuffix(" ")
            texts = [text.removeprefix(prompt) for text in texts]
        prompt = text_of(prompt, prompt_key)
        if (system := fields.take_text(*SYSTEM_KEYS)) not in prompt:
            prompt = f"{system}\n\n{prompt}"
        return [Text(prompt + text, prompt) for text in texts]

    def chats(
        self,
        fields: Fields,
        asked: list[Message],
        endings: list[list[Message]],
        prompt_is_text: bool,
    ) -> list[Text | Chat]:
        wholes = [with_prompt(ending, asked, prompt_is_text) for ending in endings]
        if len(wholes) == 1:
            chat = self.chat(fields, wholes[0])
            # Alpaca's history is trained, but answers within a prompt are not.
            chat.first_answer = (
                0 if prompt_is_text else len(chat.messages) - len(wholes[0]) + len(asked)
            )
            return [chat]
        shared = 0
        while shared < min(map(len, wholes)) - 1 and wholes[0][shared] == wholes[1][shared]:
            shared += 1
        if shared == 0 or any(whole[shared]["role"] != "assistant" for whole in wholes):
            raise InputError(
                '"chosen" and "rejected" must answer the same prompt or the same messages; '
                "if each is text that includes its prompt, leave out --chat"
            )
        context = self.chat(fields, wholes[0][:shared])
        start, arguments = context.messages, context.template_arguments
        return [Chat(start + whole[shared:], arguments, len(start)) for whole in wholes]

    def chat(self, fields: Fields, messages: list[Message]) -> Chat:
        """Adds what stands beside the messages: earlier turns, a system prompt and tools."""
        history = []
        if fields.has("history"):
            for exchange in list_of(fields.take("history"), "history", list):
                if len(exchange) != 2:
                    raise InputError('"history" must hold pairs of a prompt and its answer')
                history += self.reader.turns(exchange[0], "history", "user")
                history += self.reader.turns(exchange[1], "history", "assistant")
        has_system = bool(messages) and messages[0]["role"] == "system"
        start, messages = messages[:has_system], messages[has_system:]
        if not has_system and fields.has(*SYSTEM_KEYS):
            start = [{"role": "system", "content": fields.take_text(*SYSTEM_KEYS)}]
        arguments = nested(fields.take("chat_template_kwargs") or {}, '"chat_template_kwargs"')
        if not isinstance(arguments, dict):
            raise InputError('"chat_template_kwargs" must be an object')
        among_arguments = arguments.pop("tools", None)
        if tools := list_of(fields.take("tools") or among_arguments or [], "tools", dict):
            arguments["tools"] = [
                tool
                if isinstance(tool.get("function"), dict)
                else {"type": "function", "function": tool}
                for tool in tools
            ]
        return Chat(start + history + messages, arguments)

    def account_for(self, fields: Fields, example: Text | Chat) -> None:
        """Counts what was not read, and refuses it if an example could not do without it."""
        is_plain = isinstance(example, Text) and example.prompt is None
        for key, value in fields.unread().items():
            name = key.strip().lower()
            is_content = name in CONTENT_KEYS or (name == "text" and isinstance(example, Chat))
            if is_content and not is_plain and not self.is_copy(name, value, example):
                raise InputError(
                    f'"{key}" has no place in this form of record; '
                    f"if it is not needed, pass --ignore {key}"
                )
            self.left_out[key] += 1

    def is_copy(self, name: str, value: Any, example: Text | Chat) -> bool:
        if isinstance(example, Text):
            return isinstance(value, str) and value.strip() in example.text
        if name in CONVERSATION_KEYS:
            return self.reader.messages(value, name) == example.messages
        if not isinstance(value, str):
            return False
        if name == "text":  # It may be the same conversation in some template.
            return all(turn["content"].strip() in value for turn in example.messages[-1:])
        role = "assistant" if name in ANSWER_KEYS else "system" if name in SYSTEM_KEYS else "user"
        return any(m["role"] == role and value.strip() in m["content"] for m in example.messages)
