"""each_header.py BUILD: every header compiles alone, with warnings as errors.

A header starts from the precompiled form of one that it includes anyway, and so sees no more than
it asks for.
"""

import re
import sys
import tempfile
from functools import cache
from pathlib import Path

from clang import WARNINGS, flags, run_all, tracked

# From the largest down. The first that a header includes is taken.
BASES = {
    False: [
        "train/runner",
        "tensor/tensor",
        "comm/rank",
        "io/json",
        "backend/kernels",
        "core/shape",
    ],
    True: ["backend/cuda/cuda", "backend/cuda/queue"],
}


@cache
def included_by(header: str) -> frozenset[str]:
    unconditional = re.sub(r"^#if.*?^#endif", "", Path(header).read_text(), flags=re.M | re.S)
    direct = {f"include/{name}" for name in re.findall(r'^#include "(.*)"', unconditional, re.M)}
    return frozenset(direct).union(*map(included_by, direct))


def main() -> None:
    headers = tracked("include", ":!:*/torch.hpp")  # tests/run.sh --peers has LibTorch
    precompiling, checking = [], []
    with tempfile.TemporaryDirectory() as folder:
        for as_cuda, names in BASES.items():
            clang = ["clang++-22", *flags(Path(sys.argv[1]), as_cuda), *WARNINGS, "/dev/null"]
            bases = {f"include/zeropar/{n}.hpp": f"{folder}/{n.replace('/', '_')}" for n in names}
            for base, file in bases.items():
                emit = ["-S", "-Xclang", "-emit-pch", "-fpch-instantiate-templates"]
                precompiling.append([*clang, *emit, "-include", base, "-o", file])
            for header in headers:
                if bool(re.search("cuda|nccl", header)) == as_cuda:
                    start = [["-include-pch", bases[b]] for b in bases if b in included_by(header)]
                    checking.append(
                        [*clang, "-fsyntax-only", *next(iter(start), []), "-include", header]
                    )
        run_all(precompiling)
        run_all(checking)
    print(f"{len(checking)} headers")


if __name__ == "__main__":
    main()
