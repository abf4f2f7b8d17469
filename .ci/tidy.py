"""tidy.py BUILD: clang-tidy on every C++ and CUDA file.

Nearly all its time goes into the library's headers, so files are checked several to a unit.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from clang import WARNINGS, flags, run_all, tracked

# The longest come first. A file belongs to the first unit that matches it, or else is alone.
JOINED = [
    r"tests/(?!gpu|train/alloc).*_test\.cpp|tests/support/(fitting|gpts|llamas|checkpoints)\.cpp"
    r"|tests/docs/contexts\.cpp",
    r"tests/(backend/cuda/.*|gpu/(on_gpu|algebra_test|embedding_test))\.cu",
    r"examples/(train/(?!no_cuda)|plan/(?!no_cuda|main)).*\.cpp|examples/plan/no_cuda\.cpp",
    r"tests/gpu/(.*_test|on_cpu)\.cpp|tests/(train/allocation_test|support/instances)\.cpp"
    r"|benchmarks/cuda/step_counts\.cpp",
    r"examples/(train|train/check|plan)/cuda\.cu",
    r"tests/gpusim/(cublas|cudnn|nccl)/.*\.cpp",
    r"tests/gpusim/(memory|runtime)/.*\.cpp",
    r"tests/gpusim/ptx/.*\.cpp",
    r"cmake/precompiled/.*\.cpp",
    r"cmake/attention_instances\.cu|benchmarks/cuda/all_kernels\.cu",
]
# Files whose names would clash, and so get a namespace each.
WRAPPED = [
    r"examples/(capabilities/|hosts/)?\w+\.cpp"
    r"|tests/(api|peers|compile|packaging)/(?!.*/main).*\.cpp"
    r"|examples/plan/main\.cpp|benchmarks/.*\.cpp|tests/comm/.*_cases\.cpp",
    r"(examples/hosts/\w+|tests/api/.*|tests/gpu/nccl_cases)\.cu",
    r"tests/gpusim/tests/\w+_test\.cu",
    r"tests/gpusim/tests/\w+_test\.cpp",
]
LAST_IN_THEIR_UNITS = [
    "tests/docs/contexts.cpp",  # turns warnings off
    "cmake/precompiled/core.cpp",  # declares the kernels extern
    "tests/comm/mpi_cases.cpp",  # replaces operator new, so it can have no namespace
]
DEFINITIONS = ["ZEROPAR_FIXTURES", "ZEROPAR_DOCS", "ZEROPAR_DEMO_TEXT", "GPUSIM_PROGRAM"]


def wrapped(files: list[str]) -> str:
    """What they include comes first, so that it stays outside their namespaces."""
    lines = []
    for file in map(Path, files):
        text = re.sub(r"^#ifdef __CUDACC__\n#include .*", "", file.read_text(), flags=re.M)
        for bracket, name in re.findall(r'^#include (["<])(.*)[">]', text, re.M):
            beside = (file.parent / name).resolve()
            lines.append(f'#include "{beside if bracket == chr(34) and beside.exists() else name}"')
    lines.append('#pragma GCC diagnostic ignored "-Wreturn-type"')  # main is no longer special
    lines.append('#pragma GCC diagnostic ignored "-Wshadow"')
    for number, name in enumerate(files):
        lines.append(f'namespace file_{number} {{\n#include "{Path(name).resolve()}"\n}}')
    return "\n".join(lines) + "\n"


def command(files: list[str], before: list[str], folder: str) -> list[str]:
    """The last file is the main one, and its folder's settings apply."""
    simulator = files[-1].startswith("tests/gpusim")
    arguments = [*flags(Path(sys.argv[1]), files[-1].endswith(".cu")), f"-I{folder}"]
    arguments += [f"-I{Path.cwd()}/tests/{below}" for below in ("", "gpusim", "gpusim/include")]
    arguments += [
        "-DZEROPAR_GPUSIM",
        "-DZEROPAR_PREBUILT_CUDA",
        "-DCONFIGURED_AMOUNT=1",
        *(f'-D{name}=""' for name in DEFINITIONS),
    ]
    if not simulator and files[-1].endswith(".cpp"):
        arguments += WARNINGS
    for file in before:
        arguments += ["-include", str(Path(file).resolve())]
    checks = "--checks=-bugprone-suspicious-include"
    return ["clang-tidy-22", "--quiet", checks, str(Path(files[-1]).resolve()), "--", *arguments]


def main() -> None:
    left = tracked("*.cpp", "*.cu", ":!:*/libtorch/*")  # see tests/run.sh --peers
    # It has only declarations. Its code is the API reference's examples, which discard results.
    left.remove("tests/docs/api_contexts.cpp")
    left.sort(key=lambda file: file in LAST_IN_THEIR_UNITS)
    total, commands = len(left), []
    with tempfile.TemporaryDirectory() as folder:
        extract = ["awk", "-v", f"folder={folder}", "-f", "tests/docs/extract.awk"]
        subprocess.run([*extract, *tracked("docs/*.md")], check=True)
        for number, pattern in enumerate(JOINED + WRAPPED):
            files = [file for file in left if re.fullmatch(pattern, file)]
            left = [file for file in left if file not in files]
            before = files[:-1]
            if pattern in WRAPPED:
                unit = Path(folder, f"{number}.cpp")
                unit.write_text(wrapped(before))
                before = [str(unit)]
            commands.append(command(files, before, folder))
        run_all(commands + [command([file], [], folder) for file in left])
    print(f"{total} files")


if __name__ == "__main__":
    main()
