"""One run of a contender, on two ranks of one thread each."""

import array
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

WARMUP = 2  # steps
PACE_COLUMNS = "Pace of the weights' products | Of all products"


@dataclass(frozen=True)
class Shape:
    layers: int = 2
    seq: int = 512
    micro_batch: int = 2  # half the step's sequences
    vocabulary: int = 8192
    hidden: int = 512
    inner: int = 2048
    heads: int = 8

    def flops(self) -> int:
        """Of one rank's step: three products with each weight, and six in causal attention."""
        per_layer = 4 * self.hidden + 3 * self.inner + self.seq
        tokens = self.seq * self.micro_batch
        return 6 * tokens * self.hidden * (self.layers * per_layer + self.vocabulary)

    def products_over_weight_products(self) -> float:
        attention = 6 * self.seq * self.micro_batch * self.hidden * self.layers * self.seq
        return self.flops() / (self.flops() - attention)


@dataclass(frozen=True)
class Result:
    step_ms: list[float]
    mib: float = 0.0  # the ranks' mean peak

    @property
    def ms(self) -> float:
        return statistics.median(self.step_ms[WARMUP:] or self.step_ms[-1:])


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def paces(of_weights: list[float], products_over_weight_products: float) -> str:
    """Two cells: a step's pace by its weights' products as timed, and by all at the same rate."""
    of_all = [pace * products_over_weight_products for pace in of_weights]
    return f"{spread(of_weights)} | {spread(of_all)}"


def run(command: list[str], environment: dict[str, str] | None = None) -> tuple[str, float]:
    """Its output, and the most MiB that it held in memory which is no file's."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=errors)
        peak = 0
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))
            time.sleep(0.05)
        output.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
        return output.read(), peak / 1024


@dataclass(frozen=True)
class Runner:
    build: Path
    folder: Path  # for inputs and outputs
    openblas: bool = True

    def inputs(self, shape: Shape, precision: str, steps: int) -> list[str]:
        config = {
            "model_type": "llama",
            "vocab_size": shape.vocabulary,
            "hidden_size": shape.hidden,
            "intermediate_size": shape.inner,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
        }
        (self.folder / "config.json").write_text(json.dumps(config))
        flags = f"--precision {precision} --seq {shape.seq} --steps {steps}".split()
        return [*flags, "--model", str(self.folder)]

    def ours(self, method: str, shape: Shape, precision: str, steps: int) -> Result:
        """`method` is zero3, mpi (the same in two processes), tp or pp."""
        sequences = 2 * shape.micro_batch
        layout = {
            "tp": f"--mesh tp=2 --micro-batch {sequences}",
            "pp": f"--mesh pp=2 --schedule 1f1b --micro-batch 1 --accum {sequences}",
        }.get(method, f"--mesh dp=2 --zero 3 --micro-batch {shape.micro_batch}")
        data, metrics = self.folder / "tokens.bin", self.folder / "metrics.jsonl"
        data.write_bytes(array.array("H", random.Random(0).choices(range(8192), k=1 << 18)))
        command = ["mpirun", "--allow-run-as-root", "-n", "2"] if method == "mpi" else []
        command += [str(self.build / "examples/train"), *self.inputs(shape, precision, steps)]
        command += f"{layout} --backend cpu --threads 1 --lr 1e-4".split()
        _, mib = run([*command, "--data", str(data), "--metrics", str(metrics)])
        times = [json.loads(line)["step_ms"] for line in metrics.read_text().splitlines()]
        return Result(times, mib / 2)

    def libraries_mib(self) -> float:
        """A rank's share of what train holds with next to no model: above all, CUDA's libraries."""
        tiny = Shape(layers=1, seq=4, vocabulary=256, hidden=2, inner=2, heads=1)
        command = [str(self.build / "examples/train"), *self.inputs(tiny, "fp32", 5000)]
        return run([*command, "--backend", "cpu", "--threads", "1"])[1] / 2

    def floor(self, shape: Shape, precision: str, steps: int) -> Result:
        tokens = shape.seq * shape.micro_batch
        return self.products(precision, "llama-small", shape.layers, tokens, steps)

    def products(self, *arguments: str | int) -> Result:
        output, _ = run([str(self.build / "benchmarks/product_floor"), *map(str, arguments)])
        return Result([float(line) for line in output.split()])

    def peer(self, method: str, shape: Shape, precision: str, steps: int) -> Result:
        unset = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        # tcmalloc always helps. OpenBLAS doubles PyTorch's fp32 GEMM on some processors.
        preload = "libtcmalloc_minimal.so.4" + (" libopenblas.so.0" if self.openblas else "")
        environment |= {"LD_PRELOAD": preload, "DS_ACCELERATOR": "cpu"}
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, str(Path(__file__).with_name("peer.py")), method]
        command += [*self.inputs(shape, precision, steps), "--micro-batch", str(shape.micro_batch)]
        output, _ = run(command, environment)
        return Result(**json.loads(output.splitlines()[-1]))
