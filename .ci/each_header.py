"""each_header.py BUILD: every header compiles alone, with warnings as errors.

Each is precompiled on top of the largest one that it includes anyway, and so sees no more than it
asks for.
"""

import re
import sys
import tempfile
from functools import cache
from pathlib import Path

from clang import WARNINGS, flags, run_all, tracked


def is_cuda(header: str) -> bool:
    return re.search("cuda|nccl", header) is not None


@cache
def included_by(header: str) -> frozenset[str]:
    unconditional = re.sub(r"^#if.*?^#endif", "", Path(header).read_text(), flags=re.M | re.S)
    direct = {f"include/{name}" for name in re.findall(r'^#include "(.*)"', unconditional, re.M)}
    return frozenset(direct).union(*map(included_by, direct))


def base_of(header: str) -> str | None:
    alike = sorted(other for other in included_by(header) if is_cuda(other) == is_cuda(header))
    return max(alike, key=lambda other: len(included_by(other)), default=None)


def depth_of(header: str) -> int:
    base = base_of(header)
    return 0 if base is None else depth_of(base) + 1


def main() -> None:
    headers = tracked("include", ":!:*/interop/torch*")  # tests/run.sh --peers has LibTorch
    clang = {cuda: ["clang++-22", *flags(Path(sys.argv[1]), cuda)] for cuda in (False, True)}
    with tempfile.TemporaryDirectory() as folder:
        compiled = {header: f"{folder}/{number}" for number, header in enumerate(headers)}

        def command(header: str) -> list[str]:
            base = base_of(header)
            start = ["-include-pch", compiled[base]] if base else []
            emit = ["-S", "-Xclang", "-emit-pch", "-fpch-instantiate-templates"]
            source = ["-include", str(Path(header).resolve()), "/dev/null"]
            return [
                *clang[is_cuda(header)],
                *WARNINGS,
                *start,
                *source,
                *emit,
                "-o",
                compiled[header],
            ]

        for depth in sorted(set(map(depth_of, headers))):
            run_all([command(header) for header in headers if depth_of(header) == depth])
    print(f"{len(headers)} headers")


if __name__ == "__main__":
    main()
