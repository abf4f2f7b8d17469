"""Fine-tuning SmolLM2-135M on one rank of two threads, beside transformers and PEFT.

As a program, it times PyTorch with one of its settings, and prints each step's milliseconds.
"""

import array
import functools
import json
import os
import random
import statistics
import sys
import time
from dataclasses import dataclass

from generation import pretrained_folder
from runs import PACE_COLUMNS, WARMUP, Result, Runner, paces, run, spread

LAYERS, HIDDEN, KEYS, INNER, VOCABULARY = 30, 576, 192, 1536, 49152
LORA_RANK, LR, GOAL = 8, 1e-5, 2.0


@dataclass(frozen=True)
class Case:
    title: str
    seq: int
    lora: bool = False

    def products_over_weight_products(self) -> float:
        """The FLOPs of all products of a step, divided by those of the model's own weights."""
        weights = HIDDEN * (LAYERS * (2 * HIDDEN + 2 * KEYS + 3 * INNER) + VOCABULARY)
        adapters = LAYERS * LORA_RANK * (9 * HIDDEN + 2 * KEYS + 3 * INNER) if self.lora else 0
        others = 3 * (adapters + LAYERS * HIDDEN * self.seq)
        return 1 + others / ((2 if self.lora else 3) * weights)


CASES = {
    "smollm2": Case("SmolLM2-135M, sequence 1,024", 1024),
    "smollm2-lora": Case("The same with LoRA", 1024, lora=True),
    "smollm2-long": Case("Without LoRA, sequence 4,096", 4096),
}
Setting = tuple[str, str, str]  # eager or compiled, the precision and the BLAS


def time_pytorch(case: Case, mode: str, precision: str, steps: int) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if case.lora and precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(pretrained_folder(), dtype=dtype)
    if case.lora:
        import peft

        adapters = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, fused=True)
    forward = torch.compile(model) if mode == "compiled" else model
    times = []
    for _ in range(steps):
        tokens = torch.randint(VOCABULARY, (1, case.seq))
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = forward(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def peer(name: str, setting: Setting, steps: int) -> Result:
    mode, precision, blas = setting
    preload = "libtcmalloc_minimal.so.4" + (" libopenblas.so.0" if blas == "OpenBLAS" else "")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS")}
    environment |= {"LD_PRELOAD": preload, "OMP_NUM_THREADS": "2"}
    output, mib = run([sys.executable, __file__, name, mode, precision, str(steps)], environment)
    return Result(json.loads(output.splitlines()[-1]), mib)


def ours(runner: Runner, case: Case, steps: int) -> Result:
    data, metrics = runner.folder / "tokens.bin", runner.folder / "metrics.jsonl"
    data.write_bytes(array.array("H", random.Random(0).choices(range(VOCABULARY), k=1 << 18)))
    metrics.unlink(missing_ok=True)
    flags = f"--backend cpu --threads 2 --precision bf16 --seq {case.seq} --micro-batch 1 --lr {LR}"
    flags += f" --steps {steps}" + (f" --lora r={LORA_RANK},alpha={LORA_RANK}" if case.lora else "")
    files = [f"--model={pretrained_folder()}", f"--data={data}", f"--metrics={metrics}"]
    _, mib = run([str(runner.build / "examples/train"), *flags.split(), *files])
    return Result([json.loads(line)["step_ms"] for line in metrics.read_text().splitlines()], mib)


@functools.cache
def fastest_setting(lora: bool, precision: str) -> Setting:
    """A short run of each, at sequence 1,024, chooses the BLAS and then whether to compile."""
    name = "smollm2-lora" if lora else "smollm2"
    trials: dict[Setting, float] = {}
    for blas in "its own BLAS", "OpenBLAS":
        trials["eager", precision, blas] = peer(name, ("eager", precision, blas), WARMUP + 1).ms
    compiled = "compiled", precision, min(trials, key=trials.__getitem__)[2]
    trials[compiled] = peer(name, compiled, WARMUP + 1).ms
    print(f"{name}: PyTorch's settings, in ms: {trials}", file=sys.stderr)
    return min(trials, key=trials.__getitem__)


def report_finetuning(
    runner: Runner, names: list[str], rounds: int, steps: int, has_bf16: bool
) -> None:
    print("| Case | Peer's setting | zeropar, ms | Times as fast | Goal ", end="")
    print(f"| {PACE_COLUMNS} | MiB, zeropar and the peer |")
    print("|---|---|--:|---|--:|---|---|---|")
    for name in names:
        case = CASES[name]
        setting = fastest_setting(case.lora, "bf16" if has_bf16 else "fp32")
        model = "smollm2-frozen" if case.lora else "smollm2"
        own_ms, gains, shares = [], [], []
        for _ in range(rounds):
            own, theirs = ours(runner, case, steps), peer(name, setting, steps)
            floor = runner.products("bf16", model, LAYERS, case.seq, WARMUP).ms
            own_ms.append(own.ms)
            gains.append(theirs.ms / own.ms)
            shares.append(floor / own.ms)
            print(f"{name}: {own.ms:.0f}, peer {theirs.ms:.0f}, floor {floor:.0f}", file=sys.stderr)
        print(
            f"| {case.title} | {', '.join(setting)} | {statistics.median(own_ms):,.0f} | "
            f"{spread(gains)} | {GOAL} | {paces(shares, case.products_over_weight_products())} | "
            f"{own.mib:,.0f} and {theirs.mib:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    print(json.dumps(time_pytorch(CASES[sys.argv[1]], sys.argv[2], sys.argv[3], int(sys.argv[4]))))
