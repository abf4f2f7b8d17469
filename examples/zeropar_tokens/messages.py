"""Gives messages of OpenAI, ShareGPT and transformers the one form that chat templates read."""

from collections import Counter
from typing import Any

from . import InputError
from .fields import Fields, list_of, text_of
from .records import nested

Message = dict[str, Any]  # It has the keys that transformers' chat templates read.

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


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
    given = Fields(function, []).take("arguments", "parameters", "args", "input")
    arguments = nested(given or {}, f'"arguments" of the call to {name!r}')
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


class MessageReader:
    def __init__(self, ignored: list[str], left_out: Counter[str]) -> None:
        self.ignored, self.left_out = ignored, left_out

    def turns(self, value: Any, key: str, role: str) -> list[Message]:
        if isinstance(value, list | dict):
            return self.messages([value] if isinstance(value, dict) else value, key)
        return [{"role": role, "content": text_of(value, key)}]

    def messages(self, value: Any, key: str) -> list[Message]:
        return [self.message(item, key) for item in list_of(value, key, dict)]

    def message(self, item: dict[str, Any], key: str) -> Message:
        fields = Fields(item, self.ignored)
        speaker = fields.take_text("role", "from").strip().lower()
        if speaker not in ROLES:
            raise InputError(
                f'a message of "{key}" has the role {speaker!r:.40} among {fields.names!r:.200}; '
                "it must be system, user, assistant or tool"
            )
        has_content = fields.find("content", "value")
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
        if not has_content and not calls and not reasoning:
            raise InputError(f'a message of "{key}" has no "content" among {fields.names!r:.200}')
        self.left_out.update(f"{key}.{name}" for name in fields.unread())
        return message
