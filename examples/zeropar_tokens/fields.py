"""Takes values of the expected kinds out of a record, and knows what is left."""

import json
import re
from typing import Any

from . import InputError
from .records import nested

SURROGATE = re.compile("[\ud800-\udfff]")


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
