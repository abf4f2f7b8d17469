"""Finds which form of data a record has, and gives the same example for every form."""

import json
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from . import InputError
from .records import nested

Message = dict[str, Any]  # It has the keys that transformers' chat templates read.

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
CONVERSATION_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "instruction", "question")
ANSWER_KEYS = ("answer", "completion", "output", "response")
INPUT_KEYS = ("input", "context")
SYSTEM_KEYS = ("system", "system_prompt")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# An example without one of these would teach something else, so they are never just left out.
CONTENT_KEYS = {
    *(CONVERSATION_KEYS + PROMPT_KEYS + ANSWER_KEYS + INPUT_KEYS + SYSTEM_KEYS),
    *("chosen", "rejected", "history", "tools", "image", "images", "audio", "video"),
}
SURROGATE = re.compile("[\ud800-\udfff]")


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


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def text_of(value: Any, key: str) -> str:
    if not isinstance(value, str) or SURROGATE.search(value):
        raise InputError(f'"{key}" must be text, but is {json.dumps(value, default=str):.60}')
    return value


def list_of(value: Any, key: str, kind: type) -> list[Any]:
    items = nested(value, f'"{key}"')
    if not isinstance(items, list):
        raise InputError(f'"{key}" must be a list, but is {items!r:.60}')
    items = [nested(item, f'an item of "{key}"') for item in items]
    for item in items:
        if not isinstance(item, kind):
            wanted = "objects" if kind is dict else "lists"
            raise InputError(f'"{key}" must hold {wanted}, but holds {item!r:.60}')
    return items


class Fields:
    """The fields of a record or a message. Those that were never taken stay in `rest`."""

    def __init__(self, values: dict[str, Any], ignored: list[str]) -> None:
        self.names = list(values)
        self.rest = {k: v for k, v in values.items() if v is not None and k not in ignored}

    def find(self, *names: str | None) -> str | None:
        """The first of these that is there, in any case, and one that is not empty if possible."""
        keys = [name for name in names if name in self.rest]
        keys += [key for key in self.rest if str(key).strip().lower() in names]
        return min(keys, key=lambda key: is_empty(self.rest[key or ""]), default=None)

    def has(self, *names: str | None) -> bool:
        return not is_empty(self.rest.get(self.find(*names) or ""))

    def take(self, *names: str | None) -> Any:
        return self.rest.pop(self.find(*names) or "", None)

    def take_text(self, *names: str) -> str:
        key = self.find(*names)
        return text_of(self.rest.pop(key), key) if key else ""

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self.rest.items() if not is_empty(value)}


def content_of(value: Any) -> str:
    if not isinstance(value, list):
        return text_of("" if value is None else value, "content")
    parts = list_of(value, "content", dict)
    if other := [part.get("type") for part in parts if part.get("type") != "text"]:
        raise InputError(f"a message has a part of type {other[0]!r}, but only text can be read")
    return "".join(text_of(part.get("text"), "text") for part in parts)


def tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI stores the arguments as text, which a template would quote a second time."""
    function = call.get("function", call)
    if not isinstance(function, dict):
        raise InputError(f"a tool call must be an object, but is {function!r:.60}")
    name = text_of(function.get("name"), "name")
    arguments = nested(function.get("arguments") or {}, f'"arguments" of the call to {name!r}')
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


class FormReader:
    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.left_out: Counter[str] = Counter()  # It counts the unread fields by their names.

    def examples(self, record: dict[str, Any]) -> list[Text | Chat]:
        """One example, or a chosen and a rejected one."""
        choices = self.choices
        fields = Fields(record, choices.ignored)
        prompts = (choices.prompt_key,) if choices.prompt_key else PROMPT_KEYS
        answers = (choices.answer_key,) if choices.answer_key else ANSWER_KEYS
        has_pair = fields.find(*prompts) and fields.find(*answers)
        named_pair = has_pair and (choices.prompt_key or choices.answer_key)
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
        return self.messages(fields.take(key), key)

    def preference(self, fields: Fields, prompts: tuple[str, ...]) -> list[Text | Chat]:
        for key in ("chosen", "rejected"):
            if not fields.find(key):
                raise InputError(f'no "{key}" among {fields.names!r:.300}')
        return self.answered(fields, prompts + CONVERSATION_KEYS, ["chosen", "rejected"])

    def answered(
        self, fields: Fields, prompts: tuple[str, ...], answer_keys: list[str]
    ) -> list[Text | Chat]:
        """A prompt with each of its answers. Each is text, or messages."""
        prompt_key = fields.find(*prompts) or ""
        prompt = fields.take(prompt_key)
        answers = {key: fields.take(key) for key in answer_keys}
        if prompt_key in CONVERSATION_KEYS:
            prompt = nested(prompt, f'"{prompt_key}"')
        elif isinstance(prompt, str):
            prompt = "\n\n".join(filter(None, [prompt, fields.take_text(*INPUT_KEYS)]))
        is_alpaca = prompt_key.lower() == "instruction" and not self.choices.prompt_key
        has_messages = any(isinstance(value, list | dict) for value in [prompt, *answers.values()])
        if not (self.choices.chat or is_alpaca or has_messages):
            texts = [text_of(answer, key) for key, answer in answers.items()]
            if prompt is None:  # Both texts start with it.
                prompt = os.path.commonprefix(texts).removesuffix(" ")
                texts = [text.removeprefix(prompt) for text in texts]
            system = fields.take_text(*SYSTEM_KEYS)
            prompt = (system and f"{system}\n\n") + text_of(prompt, prompt_key)
            return [Text(prompt + text, prompt) for text in texts]

        asked = [] if prompt is None else self.turns(prompt, prompt_key, "user")
        endings = [self.turns(answer, key, "assistant") for key, answer in answers.items()]
        if len(endings) == 2 and any(turn["role"] == "user" for turn in endings[0][:-1]):
            # Both may be whole conversations, and then a prompt beside them is only a copy.
            shared = 0
            while shared < min(map(len, endings)) - 1 and endings[0][shared] == endings[1][shared]:
                shared += 1
            start, endings = endings[0][:shared], [ending[shared:] for ending in endings]
            asked = start if all(turn in start for turn in asked) else asked + start
        if not asked:
            raise InputError(f'no "{prompts[0]}" among {fields.names!r:.300}')
        # Alpaca's history is trained, but answers within a prompt or a preference are not.
        trains_history = len(endings) == 1 and isinstance(prompt, str)
        context = self.chat(fields, asked)
        first = 0 if trains_history else len(context.messages)
        return [Chat(context.messages + end, context.template_arguments, first) for end in endings]

    def chat(self, fields: Fields, messages: list[Message]) -> Chat:
        """Adds what stands beside the messages: earlier turns, a system prompt and tools."""
        history = []
        if fields.has("history"):
            for exchange in list_of(fields.take("history"), "history", list):
                if len(exchange) != 2:
                    raise InputError('"history" must hold pairs of a prompt and its answer')
                history += self.turns(exchange[0], "history", "user")
                history += self.turns(exchange[1], "history", "assistant")
        has_system = bool(messages) and messages[0]["role"] == "system"
        start, messages = messages[:has_system], messages[has_system:]
        if not has_system and fields.has(*SYSTEM_KEYS):
            start = [{"role": "system", "content": fields.take_text(*SYSTEM_KEYS)}]
        arguments = nested(fields.take("chat_template_kwargs") or {}, '"chat_template_kwargs"')
        if not isinstance(arguments, dict):
            raise InputError('"chat_template_kwargs" must be an object')
        if tools := list_of(fields.take("tools") or [], "tools", dict):
            arguments["tools"] = [
                tool if "function" in tool else {"type": "function", "function": tool}
                for tool in tools
            ]
        return Chat(start + history + messages, arguments)

    def turns(self, value: Any, key: str, role: str) -> list[Message]:
        if isinstance(value, list | dict):
            return self.messages([value] if isinstance(value, dict) else value, key)
        return [{"role": role, "content": text_of(value, key)}]

    def messages(self, value: Any, key: str) -> list[Message]:
        return [self.message(item, key) for item in list_of(value, key, dict)]

    def message(self, item: dict[str, Any], key: str) -> Message:
        fields = Fields(item, self.choices.ignored)
        speaker = fields.take_text("role", "from").strip().lower()
        if speaker not in ROLES:
            raise InputError(
                f'a message of "{key}" has the role {speaker!r:.40} among {fields.names!r:.200}; '
                "it must be system, user, assistant or tool"
            )
        has_content = {"content", "value"} & set(item) or fields.find("content", "value")
        message: Message = {
            "role": ROLES[speaker],
            "content": content_of(fields.take("content", "value")),
        }
        calls = fields.take("tool_calls", "function_call")
        if speaker == "function_call":
            calls, message["content"] = message["content"], ""
        if calls := nested(calls or [], '"tool_calls"'):
            listed = list_of([calls] if isinstance(calls, dict) else calls, "tool_calls", dict)
            message["tool_calls"] = [tool_call(call) for call in listed]
        if reasoning := fields.take_text(*REASONING_KEYS):
            message |= dict.fromkeys(REASONING_KEYS, reasoning)  # Templates differ in the name.
        message |= {k: fields.take_text(k) for k in ("name", "tool_call_id") if fields.has(k)}
        weight = fields.take("weight")
        if weight not in (None, 0, 1):
            raise InputError(f'"weight" must be 0 or 1, but is {weight!r:.60}')
        if weight == 0:
            message["weight"] = 0
        if not has_content and not calls and fields.unread():
            raise InputError(f'a message of "{key}" has no "content" among {fields.names!r:.200}')
        self.left_out.update(f"{key}.{name}" for name in fields.unread())
        return message

    def account_for(self, fields: Fields, example: Text | Chat) -> None:
        """Counts what was not read, and refuses it if an example could not do without it."""
        for key, value in fields.unread().items():
            is_plain = isinstance(example, Text) and example.prompt is None
            if key.strip().lower() in CONTENT_KEYS and not is_plain:
                if not self.is_copy(key, value, example):
                    raise InputError(
                        f'"{key}" has no place in this form of record; '
                        f"if it is not needed, pass --ignore {key}"
                    )
            else:
                self.left_out[key] += 1

    def is_copy(self, key: str, value: Any, example: Text | Chat) -> bool:
        if isinstance(example, Text):
            return isinstance(value, str) and value.strip() in example.text
        if key in CONVERSATION_KEYS:
            return self.messages(value, key) == example.messages
        return isinstance(value, str) and any(
            value.strip() in message["content"] for message in example.messages
        )
