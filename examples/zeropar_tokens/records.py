"""Reads a file as text, or as records with the place of each, whatever the records hold."""

import ast
import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from . import InputError

Record = tuple[str, dict[str, Any]]  # The place, such as "chats.jsonl:3", and the fields.

CHUNK = 1 << 18  # So many characters of a text file are read at once.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Bytes that are not UTF-8 are read as surrogates.
# NumPy prints no commas between objects. The group passes over strings.
NUMPY_GAP = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<=\})\s+(?=\{)""")
LISTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def open_zstandard(file: IO[bytes]) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(file, compression="zstd"))


UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": open_zstandard,
}


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{json.dumps(key)} is there twice")
    return fields


JSON = json.JSONDecoder(strict=False, object_pairs_hook=unique_keys)


def nested(value: Any, what: str) -> Any:
    """A list or an object, which a table stores as JSON or, from pandas, as a Python literal."""
    if not isinstance(value, str):
        return value
    try:
        return JSON.decode(value)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(NUMPY_GAP.sub(lambda gap: gap[1] or ",", value.strip()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise InputError(f"{what} is not valid JSON: {error}") from None


def without_nulls(value: Any) -> Any:
    """Parquet gives each object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


class Source:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        unpack = UNPACKERS.get(path.suffix.lower())
        self.path, self.stored = path, file
        self.unpacked = unpack(file) if unpack else file
        readers = {
            **dict.fromkeys([".jsonl", ".ndjson", ".json"], self.json_records),
            **dict.fromkeys([".csv", ".tsv"], self.csv_records),
            ".parquet": self.parquet_records,
        }
        self.suffix = (path.with_suffix("") if unpack else path).suffix.lower()
        self.records = readers.get(self.suffix)  # Plain text has none.

    def text(self, by_line: bool) -> Iterator[str]:
        """Lines or chunks, with \\n for any line ending."""
        self.decoded = io.TextIOWrapper(self.unpacked, "utf-8-sig", "surrogateescape")
        line = 1
        while piece := self.decoded.readline() if by_line else self.decoded.read(CHUNK):
            if bad := NOT_TEXT.search(piece):
                line += piece.count("\n", 0, bad.start())
                raise InputError(
                    f"{self.path}:{line}: not UTF-8 text; unpack it, or save it as UTF-8"
                )
            yield piece
            line += piece.count("\n")

    def json_records(self) -> Iterator[Record]:
        # Files that were joined with cat have a byte-order mark at the start of each.
        lines = (line.lstrip("\ufeff") for line in self.text(by_line=True))
        starts = True
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            if starts and line.lstrip().startswith("["):
                items = self.parsed(line + "".join(lines), number)
                values = [(f"{self.path}: item {i}", item) for i, item in enumerate(items, 1)]
            else:
                values = [(f"{self.path}:{number}", self.parsed(line.rstrip(), number))]
            starts = False
            for place, fields in values:
                if not isinstance(fields, dict):
                    raise InputError(f"{place}: each line or item must be one JSON object")
                yield place, fields

    def parsed(self, text: str, first_line: int) -> Any:
        try:
            return JSON.decode(text)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{self.path}:{first_line + error.lineno - 1}: {error.msg}; "
                "the file must be one JSON array, or have one JSON object on each line"
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.path}:{first_line}: {error}") from None

    def csv_records(self) -> Iterator[Record]:
        lines = self.text(by_line=True)
        start = [next(lines, "")]
        while start[-1].isspace():
            start.append(next(lines, ""))
        csv.field_size_limit(1 << 30)
        delimiter = max("\t,;" if self.suffix == ".tsv" else ",;\t", key=start[-1].count)
        # An answer may start with a space, so only the header can say that spaces mean nothing.
        is_spaced = f"{delimiter} " in start[-1]
        rows = csv.reader(
            chain(start, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
        )
        names: list[str] = []
        place = f"{self.path}:1"
        try:
            for row in rows:
                if any(cell.strip() for cell in row):
                    if names:
                        yield place, self.csv_fields(place, names, row)
                    else:
                        names = [name.strip() or f"column {i}" for i, name in enumerate(row, 1)]
                        unique_keys([(name, None) for name in names])
                place = f"{self.path}:{rows.line_num + 1}"
        except (csv.Error, ValueError) as error:
            raise InputError(f"{place}: {error}; check the header and the quotes") from None

    @staticmethod
    def csv_fields(place: str, names: list[str], row: list[str]) -> dict[str, Any]:
        if len(row) != len(names):
            raise InputError(
                f"{place}: {len(row)} cells, but the first row names {len(names)} columns: "
                f"{names!r:.200}"
            )
        return {
            name: nested(cell, f'{place}: "{name}"') if LISTED_MESSAGES.match(cell) else cell
            for name, cell in zip(names, row, strict=True)
        }

    def parquet_records(self) -> Iterator[Record]:
        import pyarrow.parquet

        # Parquet is read from its end, which a compressed stream cannot do.
        file = self.stored if self.unpacked is self.stored else io.BytesIO(self.unpacked.read())
        try:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield f"{self.path}: row {number}", without_nulls(row)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise InputError(f"{self.path}: {error}") from None


@contextmanager
def opened(path: Path) -> Iterator[Source]:
    with path.open("rb") as file:
        try:
            yield Source(path, file)
        except ImportError as error:
            raise InputError(f"{path}: {error}; run: pip install pyarrow") from None
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None):
                raise  # The system failed, perhaps on the output.
            raise InputError(f"{path} is damaged, or not what its name says: {error}") from None
