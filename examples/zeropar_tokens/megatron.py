"""Writes NAME.bin, NAME.idx and NAME.mask. docs/data.md has the formats."""

import os
import struct
import zlib
from array import array
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple


class Passage(NamedTuple):
    ids: list[int]
    mask: bytes = b""  # It has 0 or 1 for each of the first ids. All later ones count.
    ends_document: bool = True
    continues: bool = False  # It starts a further document of one conversation.

    def whole_mask(self) -> bytes:
        return self.mask.ljust(len(self.ids), b"\1")


def stamp(tokens: Path) -> bytes:
    """What ties a mask to its tokens: a CRC of evenly spaced windows, or of all of a small file."""
    size, windows, window = tokens.stat().st_size, 64, 4096
    with tokens.open("rb") as file:
        starts = (i * (size - window) // (windows - 1) for i in range(windows))
        whole = size <= windows * window
        sample = [file.read()] if whole else [os.pread(file.fileno(), window, at) for at in starts]
    return b"MASK" + struct.pack("<I", zlib.crc32(b"".join(sample)))


class TokenWriter:
    """Writes in the new folder `draft`, so that the old files stay until the new ones are whole."""

    def __init__(self, name: str, draft: Path, largest_id: int, open_files: ExitStack) -> None:
        self.name, self.draft = name, draft
        self.kind, self.width, self.code = ("H", 2, 8) if largest_id < 1 << 16 else ("i", 4, 4)
        self.lengths, self.boundaries = array("i"), array("q", [0])
        self.masked = self.longest = 0
        draft.mkdir()
        self.files = {
            part: open_files.enter_context((draft / part).open("wb"))
            for part in ("mask", "idx", "bin")
        }

    def add(self, passage: Passage) -> None:
        array(self.kind, passage.ids).tofile(self.files["bin"])
        self.files["mask"].write(passage.whole_mask())
        self.masked += passage.mask.count(0)
        self.lengths.extend([0] * passage.continues + [len(passage.ids)])
        if passage.ends_document:
            self.longest = max(self.longest, sum(self.lengths[self.boundaries[-1] :]))
            self.boundaries.append(len(self.lengths))

    def finish(self) -> None:
        index, counts = self.files["idx"], (len(self.lengths), len(self.boundaries))
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, self.code, *counts))
        offsets = array("q", accumulate((n * self.width for n in self.lengths[:-1]), initial=0))
        for values in (self.lengths, offsets, self.boundaries):
            values.tofile(index)
        self.files["bin"].flush()
        self.files["mask"].write(stamp(self.draft / "bin"))
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())

    def publish(self) -> None:
        """A new mask comes first and an old one goes last, so no tokens are ever without theirs."""
        for part in ["mask", "idx", "bin"] if self.masked else ["idx", "bin"]:
            (self.draft / part).replace(f"{self.name}.{part}")
        if not self.masked:
            Path(f"{self.name}.mask").unlink(missing_ok=True)

    def summary(self) -> str:
        count = len(self.boundaries) - 1
        documents = "1 document" if count == 1 else f"{count} documents"
        tokens = sum(self.lengths)
        trained = f", of which {tokens - self.masked} count in the loss" if self.masked else ""
        return f"{self.name}.bin: {documents}, {tokens} tokens{trained}"
