"""How the checks call clang: one set of flags for all files, and a process on each core."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]


def output_of(*command: str) -> list[str]:
    return subprocess.check_output(command, text=True).split()


def tracked(*patterns: str) -> list[str]:
    return output_of("git", "ls-files", *patterns)


def flags(build: Path, as_cuda: bool) -> list[str]:
    cache = dict(re.findall(r"^(\w+):\w+=(.*)$", (build / "CMakeCache.txt").read_text(), re.M))
    toolkit = cache["ZEROPAR_GPUSIM_CUDA_ROOT"]
    system = [f"{toolkit}/include", f"{toolkit}/include/cccl", cache["ZEROPAR_NCCL_HEADERS"]]
    system += [cache["ZEROPAR_CUDNN_HEADERS"], cache["ZEROPAR_CUDNN_FRONTEND_HEADERS"]]
    system += output_of("mpicxx", "--showme:incdirs")
    common = ["-std=c++20", "-DZEROPAR_WITH_MPI", *(f"-isystem{f}" for f in system)]
    common.append(f"-I{Path.cwd()}/include")  # the lint's filter matches whole paths
    if not as_cuda:
        return [*common, "-fopenmp", "-DZEROPAR_WITH_ONEDNN", "-xc++"]
    cuda = ["--cuda-host-only", f"--cuda-path={toolkit}", "--cuda-gpu-arch=sm_80"]
    return [*common, *cuda, "-Wno-unknown-cuda-version", "-xcuda"]


def run_all(commands: list[list[str]]) -> None:
    """Exits if any fails, once all have run."""

    def run(command: list[str]) -> bool:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode != 0:
            print(done.stdout, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        if not all(list(pool.map(run, commands))):
            sys.exit(1)
