"""Turns text into ids with a Hugging Face tokenizer, and says which of them are trained."""

import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any
from unicodedata import category

from . import InputError
from .forms import Text
from .megatron import Passage
from .records import CHUNK
from .templates import Document

CONTEXT = 1024  # So many characters on each side of a cut may affect its tokens.
TOKENIZER_FILE = re.compile(r"tokenizer|vocab|\.model$")
WORD_END = re.compile(r"(?<=\S)\s")


def load_tokenizer(name: str) -> Any:
    try:
        from transformers import AutoTokenizer  # It is slow, so --help does without it.
    except ImportError as error:
        raise InputError(f"{error}; run: pip install transformers jinja2") from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except Exception as error:  # The tokenizers library raises plain ones.
        if os.path.isdir(name) and not any(map(TOKENIZER_FILE.search, os.listdir(name))):
            raise InputError(f"{name} has no tokenizer files") from None
        raise InputError(f"cannot load the tokenizer {name}: {error}") from None
    if tokenizer.get_vocab().keys() <= set(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer files")
    return tokenizer


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal does not obey them."""
    return "".join(ascii(c)[1:-1] if category(c) == "Cc" and c not in "\n\t" else c for c in text)


class Encoder:
    def __init__(self, name: str, end_token: str | None) -> None:
        self.tokenizer = load_tokenizer(name)
        vocabulary: dict[str, int] = self.tokenizer.get_vocab()
        end = end_token or self.tokenizer.eos_token
        if end not in vocabulary:
            raise InputError(f"{name} has no end token {end or 'set'}; name one with --end-token")
        self.end, self.largest_id = vocabulary[end], max(vocabulary.values())
        self.end_text: str = end
        self.ends_early = False  # It says whether any document has the end token inside it.
        wrapped = self.tokenizer.encode("a")
        # These ids, such as that of <s>, start each text. A chat template writes its own.
        self.start: list[int] = wrapped[: wrapped.index(self.ids("a")[0][0])]

    def ids(self, *texts: str) -> Any:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids

    def ended(self, ids: list[int]) -> list[int]:
        whole = ids if ids[-1:] == [self.end] else [*ids, self.end]
        self.ends_early = self.ends_early or self.end in whole[:-1]
        return whole

    def of_stream(self, chunks: Iterable[str]) -> Iterator[Passage]:
        """The ids of the whole text. Each cut repeats some text before it, and skips its ids."""
        start, text, skip = self.start, "", 0
        for chunk in chunks:
            text += chunk
            if len(chunk) < CHUNK:
                continue
            for gap in WORD_END.finditer(text, len(text) - 4 * CONTEXT, len(text) - CONTEXT):
                rest = text[gap.start() - CONTEXT :]
                before, across = self.ids(rest[:CONTEXT], rest)
                if across[: len(before)] == before:
                    ids = self.ids(text[: gap.start()])[0][skip:]
                    yield Passage(start + ids, ends_document=False)
                    start, text, skip = [], rest, len(before)
                    break
        if text.strip():
            yield Passage(self.ended(start + self.ids(text)[0][skip:]))

    def of_batch(self, batch: list[Text | Document]) -> Iterator[Passage]:
        if not batch:
            return
        texts = [self.closed(x.text) if isinstance(x, Document) else x.text for x in batch]
        wholes = self.tokenizer(texts, add_special_tokens=False, verbose=False)
        has_offsets = bool(wholes.encodings)
        prompts = self.ids(*(self.prompt_of(x, has_offsets) for x in batch))
        for row, (example, prompt) in enumerate(zip(batch, prompts, strict=True)):
            ids = wholes.input_ids[row]
            # A token that reaches into the answer is not among the prompt's own, so it counts.
            mask = bytes(len(os.path.commonprefix([prompt, ids])))
            if isinstance(example, Text):
                ids = self.start + ids
                mask = b"" if example.prompt is None else bytes(len(self.start)) + mask
            elif has_offsets:
                mask = self.mask_of_turns(wholes.encodings[row].offsets, example.trained)
            elif len(example.trained) > 1:
                raise InputError("several answers need a tokenizer that has a tokenizer.json")
            continues = isinstance(example, Document) and example.continues
            yield Passage(self.ended(ids), mask, continues=continues)

    def closed(self, text: str) -> str:
        """A template may put a line break after the end token, which would then come twice."""
        return text.rstrip() if text.rstrip().endswith(self.end_text) else text

    @staticmethod
    def prompt_of(example: Text | Document, has_offsets: bool) -> str:
        """What must be tokenized alone to find the mask. Offsets give a document's without that."""
        if isinstance(example, Text):
            return example.prompt or ""
        return "" if has_offsets else example.text[: example.trained[0][0]]

    @staticmethod
    def mask_of_turns(offsets: list[tuple[int, int]], trained: list[tuple[int, int]]) -> bytes:
        """A token counts if any of its characters does."""
        mask = bytearray(len(offsets))
        for begin, end in trained:
            first = bisect_right(offsets, begin, key=lambda token: token[1])
            last = bisect_left(offsets, end, key=lambda token: token[0])
            mask[first:last] = b"\1" * (last - first)
        return bytes(mask)

    def marked(self, passage: Passage) -> str:
        """The text with its trained parts in brackets, shortened, and safe for a terminal."""
        parts = []
        tokens = zip(passage.ids, passage.whole_mask(), strict=True)
        for is_trained, run in groupby(tokens, key=lambda token: token[1]):
            text = self.tokenizer.decode([token for token, _ in run])
            if len(text) > 400:
                text = f"{text[:200]} ... {text[-200:]}"
            text = printable(text)
            parts.append(f"[[{text}]]" if is_trained else text)
        return "".join(parts[:8]) + (" ..." if len(parts) > 8 else "")
