#!/usr/bin/env python3
"""Time train on one GPU with each kind of attention, beside torch.compile.

Each row of the table is printed as soon as it is known, and the programs' own output goes to
standard error. The status is 1 if train fails in bf16. workload.py describes the job. PEAK_TFLOPS
gives the GPU's peak, and ZEROPAR_PEER_PYTHON names the Python that has PyTorch.
"""

import argparse
import dataclasses
import json
import math
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from workload import WARMUP, Failure, Workload, run

AIMED_SPEEDUP, AIMED_SHARE, AIMED_FP8_GAIN = 1.1, 0.57, 1.36
IN_FP8 = "zeropar in FP8"
# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first pattern that matches counts.
PEAKS = {r"H100.*PCIe": 756, r"H[12]00.*NVL": 835, r"H[12]00": 989, r"A100": 312}


class Trial(NamedTuple):
    trainer: str
    attention: str
    mode: str


# The rows for the headline come first, in case time runs out.
TRIALS = [
    Trial("zeropar", "cudnn", "captured"),
    Trial("PyTorch", "cudnn", "default"),
    Trial("zeropar", "builtin", "captured"),
    Trial("PyTorch", "flash", "default"),
    Trial(IN_FP8, "auto", "captured"),
    Trial("zeropar", "cudnn", "plain"),
    Trial("zeropar", "builtin", "plain"),
    Trial("PyTorch", "cudnn", "max-autotune-no-cudagraphs"),
    Trial("PyTorch", "flash", "max-autotune-no-cudagraphs"),
]


def peer_command(trial: Trial, workload: Workload, cache: Path) -> list[str]:
    return [
        os.environ.get("ZEROPAR_PEER_PYTHON") or sys.executable,
        str(Path(__file__).with_name("peer.py")),
        *map(str, dataclasses.astuple(workload)),
        *("--attention", trial.attention, "--mode", trial.mode),
        *("--cache", str(cache / trial.attention)),
    ]


def read_metrics(path: Path, steps: int) -> tuple[float, float]:
    """Returns the median of the warm steps in ms, and the last loss."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    if len(records) != steps:
        raise Failure(f"it reported {len(records)} of {steps} steps")
    losses = [record["loss"] for record in records]
    if not all(loss is not None and math.isfinite(loss) for loss in losses):
        raise Failure("a loss is not finite, so the time means nothing")
    if any(record.get("skipped") for record in records) or losses[-1] >= losses[0]:
        raise Failure("the model does not learn, so the time means nothing")
    return statistics.median(record["step_ms"] for record in records[WARMUP:]), losses[-1]


def find_gpu(train: Path, seconds: float) -> str:
    summary = run([str(train), "--backend", "cuda", "--steps", "0"], seconds)
    found = re.search(r" on GPU \d+ \((.*? MiB)\)", summary)
    if not found:
        raise Failure("train did not name its GPU")
    return found[1]


def peak_tflops(gpu: str) -> float | None:
    if given := os.environ.get("PEAK_TFLOPS"):
        if not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", given) or float(given) == 0:
            sys.exit(f'PEAK_TFLOPS is "{given}"; write it like "989"')
        return float(given)
    return next((peak for pattern, peak in PEAKS.items() if re.search(pattern, gpu)), None)


class Table:
    def __init__(self, workload: Workload, gpu: str) -> None:
        self.workload, self.peak = workload, peak_tflops(gpu)
        self.best_ms: dict[str, float] = {}
        print(f"{gpu}; {workload.weights} weights, {workload.micro_batch} x {workload.seq} tokens")
        print(
            "| Trainer | Attention | Mode | Step, ms | Tokens/s | TFLOP/s | Of peak | Last loss |"
        )
        print("|---|---|---|--:|--:|--:|--:|--:|", flush=True)

    def tflops(self, ms: float) -> float:
        return self.workload.flops / ms / 1e9

    def share(self, ms: float) -> str:
        return f"{self.tflops(ms) / self.peak:.1%}" if self.peak else "unknown"

    def add(self, trial: Trial, ms: float, loss: float) -> None:
        self.best_ms[trial.trainer] = min(ms, self.best_ms.get(trial.trainer, math.inf))
        rate = 1000 * self.workload.tokens / ms
        figures = f"{ms:.2f}", f"{rate:.0f}", f"{self.tflops(ms):.4g}", self.share(ms)
        print("|", " | ".join([*trial, *figures, f"{loss:.4f}"]), "|", flush=True)

    def add_note(self, trial: Trial, note: str) -> None:
        print("|", " | ".join([*trial, note]), "|", flush=True)

    def conclude(self) -> None:
        ours, theirs = self.best_ms.get("zeropar"), self.best_ms.get("PyTorch")
        print()
        if ours and theirs:
            print(f"zeropar's best is {theirs / ours:.2f} times as fast as PyTorch's best.")
        if ours and IN_FP8 in self.best_ms:
            gain = ours / self.best_ms[IN_FP8]
            print(f"FP8 is {gain:.2f} times as fast as bf16, and the aim is {AIMED_FP8_GAIN}.")
        if ours and self.peak:
            print(f"zeropar's best reaches {self.share(ours)} of {self.peak:g} TFLOP/s.")
        elif ours:
            print("Set PEAK_TFLOPS to see the share of this GPU's peak.")
        print(f"The aim on an H100 is {AIMED_SPEEDUP} times, and more than {AIMED_SHARE:.0%}.")


def compare(args: argparse.Namespace, workload: Workload, scratch: Path) -> bool:
    """Returns whether every run of train in bf16 gave a figure. Older GPUs refuse FP8."""
    deadline = time.monotonic() + args.seconds
    table = Table(workload, find_gpu(args.train, args.run_seconds))
    metrics = scratch / "metrics.jsonl"
    passed = True
    for trial in TRIALS:
        left = deadline - time.monotonic()
        if left < 15:
            table.add_note(trial, "not run: no time is left")
            continue
        if trial.trainer != "PyTorch":
            command = [*workload.train_command(args.train, scratch), "--attention", trial.attention]
            command += ["--capture"] if trial.mode == "captured" else []
            command += ["--precision", "fp8"] if trial.trainer == IN_FP8 else []
        else:
            command = peer_command(trial, workload, args.cache or scratch)
        metrics.write_text("")
        try:
            run([*command, "--metrics", str(metrics)], min(left, args.run_seconds))
            table.add(trial, *read_metrics(metrics, workload.steps))
        except Failure as failure:
            table.add_note(trial, f"failed: {failure}")
            passed = passed and trial.trainer != "zeropar"
    table.conclude()
    return passed and "zeropar" in table.best_ms


def compile_peer(workload: Workload, cache: Path, seconds: float) -> None:
    for trial in TRIALS:
        if trial.trainer == "PyTorch":
            command = peer_command(trial, dataclasses.replace(workload, steps=1), cache)
            try:
                run([*command, "--metrics", os.devnull], seconds)
            except Failure as failure:
                print(f"{trial} failed: {failure}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("--seconds", type=float, default=math.inf, help="the limit on all runs")
    parser.add_argument("--run-seconds", type=float, default=600, help="the limit on each run")
    parser.add_argument("--cache", type=Path, help="a folder for PyTorch's compiled kernels")
    parser.add_argument("--only-compile", action="store_true", help="fill that cache, and stop")
    args = parser.parse_args()
    workload = Workload.from_environment()
    if args.only_compile:
        if not args.cache:
            parser.error("--only-compile needs --cache")
        compile_peer(workload, args.cache, args.run_seconds)
        return
    with tempfile.TemporaryDirectory() as scratch:
        try:
            sys.exit(0 if compare(args, workload, Path(scratch)) else 1)
        except Failure as failure:
            sys.exit(f"Cannot time {args.train} on a GPU: {failure}")


if __name__ == "__main__":
    main()
