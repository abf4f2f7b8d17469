"""Time and weigh zeropar beside PyTorch and DeepSpeed, on two ranks of one thread each.

The contenders take turns, round after round, so that a drifting machine treats them alike.
"""

import argparse
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from chart import bar_chart
from experts import report_experts
from finetuning import CASES as REAL_CASES
from finetuning import report_finetuning
from generation import report_generation
from growth import report_growth
from runs import PACE_COLUMNS, WARMUP, Result, Runner, Shape, paces, run, spread

PEERS = {
    "ddp": "PyTorch DDP",
    "fsdp2": "PyTorch FSDP2",
    "zero2": "DeepSpeed ZeRO-2",
    "zero3": "DeepSpeed ZeRO-3",
    "tp": "PyTorch tensor parallel",
    "pp": "PyTorch 1F1B",
}
MAIN, LIGHT = Shape(), Shape(layers=8, seq=64, micro_batch=1)
DATA_PARALLEL = "ddp", "fsdp2", "zero2", "zero3"
FLOOR, MPI = "The products alone", "zeropar, two processes"
HAS_BF16 = re.search("avx512_bf16|amx_bf16| bf16", Path("/proc/cpuinfo").read_text()) is not None


@dataclass(frozen=True)
class Case:
    title: str
    shape: Shape
    method: str
    peers: tuple[str, ...]
    goal: float
    precision: str = "bf16"

    @property
    def peer_precision(self) -> str:
        """Without bf16 instructions, the peers are some thirty times as fast in fp32."""
        return self.precision if HAS_BF16 else "fp32"

    def peer_name(self, method: str) -> str:
        return PEERS[method] + ("" if self.peer_precision == self.precision else ", fp32")


CASES = {
    "bf16": Case("Main shape, ZeRO-3, bf16", MAIN, "zero3", DATA_PARALLEL, 1.8),
    "fp32": Case("Main shape, ZeRO-3, fp32", MAIN, "zero3", DATA_PARALLEL, 1.3, "fp32"),
    "light": Case("Light shape, ZeRO-3, bf16", LIGHT, "zero3", ("fsdp2", "zero3"), 4.0),
    "tp": Case("Main shape, tensor parallel, bf16", MAIN, "tp", ("tp",), 1.8),
    "pp": Case("Main shape, 1F1B, bf16", MAIN, "pp", ("pp",), 1.5),
}
Round = dict[str, float]  # the median step in ms, by contender


def measure(runner: Runner, cases: list[Case], rounds: int, steps: int) -> dict[Case, list[Round]]:
    times: dict[Case, list[Round]] = {case: [] for case in cases}
    for number in range(rounds):
        peers: dict[tuple[str, Shape, str], Result] = {}  # two cases may share a peer's run
        for case in cases:
            turn = {"zeropar": runner.ours(case.method, case.shape, case.precision, steps).ms}
            if case.method == "zero3":
                turn[FLOOR] = runner.floor(case.shape, case.precision, steps).ms
            if case is CASES["bf16"]:
                turn[MPI] = runner.ours("mpi", case.shape, case.precision, steps).ms
            for method in case.peers:
                key = method, case.shape, case.peer_precision
                peers[key] = peers.get(key) or runner.peer(*key, steps)
                turn[case.peer_name(method)] = peers[key].ms
            times[case].append(turn)
            listed = ", ".join(f"{name} {ms:.0f}" for name, ms in turn.items())
            print(f"round {number + 1}: {case.title}: {listed}", file=sys.stderr)
    return times


def report_speed(times: dict[Case, list[Round]]) -> None:
    """Ratios are taken round by round, since neighbours in time share the machine's drift."""
    print(f"| Case | Times as fast as the fastest peer | Goal | {PACE_COLUMNS} |")
    print("|---|---|--:|---|---|")
    for case, rounds in times.items():
        gains = [min(r[case.peer_name(p)] for p in case.peers) / r["zeropar"] for r in rounds]
        shares = [r[FLOOR] / r["zeropar"] for r in rounds if FLOOR in r]
        pace = paces(shares, case.shape.products_over_weight_products()) if shares else "|"
        against = "" if case.peer_precision == case.precision else ", against fp32"
        print(f"| {case.title}{against} | {spread(gains)} | {case.goal} | {pace} |")
    if rounds_with_mpi := times.get(CASES["bf16"]):
        ratios = [r[MPI] / r["zeropar"] for r in rounds_with_mpi]
        print(f"\nMPI processes take {spread(ratios)} times as long as threads.")


def report_memory(runner: Runner) -> None:
    """Two steps, since an optimizer's state is there only in the second."""
    own = runner.ours("zero3", MAIN, "bf16", 2)
    mib = own.mib - runner.libraries_mib()  # as the peers' imports are taken off
    print("| Main shape, bf16 | Peak of a rank, MiB | zeropar's share | Second step, ms |")
    print(f"|---|--:|--:|--:|\n| zeropar, ZeRO-3 | {mib:.0f} | | {own.ms:,.0f} |")
    for method in DATA_PARALLEL:
        peer = runner.peer(method, MAIN, "bf16", 2)
        print(f"| {PEERS[method]} | {peer.mib:.0f} | {mib / peer.mib:.2f} | {peer.ms:,.0f} |")


def medians(rounds: list[Round]) -> Round:
    return {name: statistics.median(r[name] for r in rounds) for name in rounds[0]}


def main() -> None:
    parts = [*CASES, *REAL_CASES, "memory", "growth", "experts", "window", "generation"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="the build folder")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument(
        "--openblas",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="give the peers OpenBLAS in place of their own BLAS",
    )
    args = parser.parse_args()
    if args.rounds < 1 or args.steps < 1:
        parser.error("--rounds and --steps must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(args.build, Path(folder), args.openblas)
        if cases := [case for name, case in CASES.items() if name in args.only]:
            times = measure(runner, cases, args.rounds, WARMUP + args.steps)
            report_speed(times)
            if args.chart:
                args.chart.write_text(bar_chart({c.title: medians(r) for c, r in times.items()}))
        if names := [name for name in REAL_CASES if name in args.only]:
            print()
            report_finetuning(runner, names, args.rounds, WARMUP + args.steps, HAS_BF16)
        for name, report in ("memory", report_memory), ("growth", report_growth):
            if name in args.only:
                print()
                report(runner)
        if "experts" in args.only:
            print()
            report_experts(runner, args.rounds, WARMUP + args.steps, HAS_BF16)
        if "window" in args.only:
            print("\n" + run([str(args.build / "benchmarks/window_cost")])[0], end="")
        if "generation" in args.only:
            print()
            report_generation(runner, args.rounds)


if __name__ == "__main__":
    main()
