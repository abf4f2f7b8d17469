"""Token files of whole examples, and layouts to train them under."""

import random
import struct
from itertools import accumulate
from pathlib import Path

from train_case import BACKEND


def examples(count, seed=0):
    """The ids and the mask of each. Any id may stand anywhere, an end token too."""
    draw = random.Random(seed)
    lengths = [draw.randint(3, 8) for _ in range(count)]
    masks = [[0, *(draw.randrange(2) for _ in range(n - 2)), 1] for n in lengths]
    return [([draw.randrange(19) for _ in mask], mask) for mask in masks]


def write(name, documents, per_conversation=1):
    sequences = [
        [0] * (i % per_conversation > 0) + [len(ids)] for i, (ids, _) in enumerate(documents)
    ]
    lengths, bounds = sum(sequences, []), list(accumulate(map(len, sequences), initial=0))
    offsets = [2 * start for start in accumulate(lengths[:-1], initial=0)]
    layout = f"<9sQBQQ{len(lengths)}i{len(lengths)}q{len(bounds)}q"
    header = (b"MMIDIDX", 1, 8, len(lengths), len(bounds))
    Path(f"{name}.idx").write_bytes(struct.pack(layout, *header, *lengths, *offsets, *bounds))
    ids = [token for tokens, _ in documents for token in tokens]
    Path(f"{name}.bin").write_bytes(struct.pack(f"<{len(ids)}H", *ids))
    Path(f"{name}.mask").write_bytes(bytes(bit for _, mask in documents for bit in mask))


def random_layouts():
    """Each takes at least 24 rows in a step."""
    draw, layouts = random.Random(1), []
    for _ in range(12 if BACKEND == "cpu" else 2):
        axes = ",".join(f"{axis}=2" for axis in draw.sample(["dp", "tp", "pp", "cp"], 2))
        layouts.append(
            f"--mesh {axes} --micro-batch 6 --accum 4 --zero {draw.randrange(4)} "
            f"--context {draw.choice(['ring', 'all2all'])} "
            f"--recompute {draw.choice(['none', 'full', 'core_attn'])}"
            + " --sequence-parallel"
            * ("tp" in axes and draw.randrange(2))
        )
    return layouts
