#!/usr/bin/env python3
"""Show where a step of train spends its time on the GPU, with each kind of attention.

The tables come from train --trace, which times each of zeropar's kernels with events. If nsys is on
PATH, its table follows, which also names the kernels of cuBLAS and cuDNN. The traces stay in the
folder. workload.py describes the job.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from workload import WARMUP, Failure, Workload, run

COMPUTE_STREAM = 1


def print_trace(path: Path) -> None:
    events = json.loads(path.read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X" and event["tid"] == COMPUTE_STREAM]
    steps = [span for span in spans if span["name"] == "zeropar step"][WARMUP:]
    if not steps:
        raise Failure(f"{path} has no step after the first {WARMUP}")
    times: dict[str, list[float]] = defaultdict(list)
    for span in spans:
        middle = span["ts"] + span["dur"] / 2
        is_kernel = span["name"][0].isupper()  # Phases and collectives are named in lower case.
        if is_kernel and any(0 <= middle - step["ts"] <= step["dur"] for step in steps):
            times[span["name"]].append(span["dur"])
    whole = sum(step["dur"] for step in steps)

    def row(name: str, calls: str, microseconds: float) -> None:
        ms = microseconds / len(steps) / 1000
        print(f"| {name} | {calls} | {ms:.3f} | {microseconds / whole:.1%} |")

    print("| Kernel | Calls per step | ms per step | Share |\n|---|--:|--:|--:|")
    for name, durations in sorted(times.items(), key=lambda item: -sum(item[1])):
        row(name, f"{len(durations) / len(steps):g}", sum(durations))
    row("Between kernels", "", whole - sum(map(sum, times.values())))
    row("The step", "", whole)


def print_nsys(train: list[str], report: Path, seconds: float) -> None:
    options = ["--trace=cuda,nvtx", "--sample=none", "--force-overwrite=true", f"--output={report}"]
    run(["nsys", "profile", *options, *train], seconds)
    with tempfile.TemporaryDirectory() as scratch:
        options = [
            "--report=cuda_gpu_kern_sum",
            "--format=csv",
            f"--sqlite={scratch}/report.sqlite",
        ]
        table = run(["nsys", "stats", "--quiet", *options, str(report)], seconds)
    for line in table.splitlines()[:21]:
        print(line[:160])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--run-seconds", type=float, default=600, help="the limit on each run")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    status = 0
    with tempfile.TemporaryDirectory() as scratch:
        train = Workload.from_environment().train_command(args.train, Path(scratch))
        for attention in "cudnn", "builtin":
            print(f"\nWith --attention {attention}:", flush=True)
            trace = args.folder / f"trace-{attention}.json"
            try:
                run([*train, "--attention", attention, "--trace", str(trace)], args.run_seconds)
                print_trace(trace)
            except Failure as failure:
                print(f"failed: {failure}")
                status = 1
        if shutil.which("nsys"):
            print("\nBy nsys, with the default attention and over all steps:", flush=True)
            try:
                print_nsys(train, args.folder / "profile.nsys-rep", args.run_seconds)
            except Failure as failure:  # Some machines forbid it, and the tables above stand.
                print(f"nsys gave no table: {failure}")
    sys.exit(status)


if __name__ == "__main__":
    main()
