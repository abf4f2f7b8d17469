"""A Qwen3-MoE with 64 experts and 8 active, on one rank of two threads, beside transformers.

As a program, it times transformers with one of its settings, and prints each step's milliseconds.
"""

import array
import json
import os
import random
import statistics
import sys
import time

from runs import WARMUP, Result, Runner, run, spread

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "moe_intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
ROWS, SEQ, LR = 2, 512, 1e-4
Setting = tuple[str, str, str]  # the experts' implementation, the precision and the BLAS


def time_transformers(implementation: str, precision: str, steps: int) -> list[float]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**CONFIG), experts_implementation=implementation
    )
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    times = []
    for _ in range(steps):
        tokens = torch.randint(8192, (ROWS, SEQ))
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def peer(setting: Setting, steps: int) -> float:
    implementation, precision, blas = setting
    preload = "libtcmalloc_minimal.so.4" + (" libopenblas.so.0" if blas == "OpenBLAS" else "")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS")}
    environment |= {"LD_PRELOAD": preload, "OMP_NUM_THREADS": "2"}
    output, _ = run([sys.executable, __file__, implementation, precision, str(steps)], environment)
    return Result(json.loads(output.splitlines()[-1])).ms


def ours(runner: Runner, precision: str, steps: int) -> float:
    folder = runner.folder / "experts"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    data, metrics = folder / "tokens.bin", folder / "metrics.jsonl"
    data.write_bytes(array.array("H", random.Random(0).choices(range(8192), k=1 << 18)))
    metrics.unlink(missing_ok=True)
    flags = f"--backend cpu --threads 2 --precision {precision} --seq {SEQ} --micro-batch {ROWS}"
    command = [str(runner.build / "examples/train"), *flags.split(), "--model", str(folder)]
    run([*command, f"--steps={steps}", f"--lr={LR}", f"--data={data}", f"--metrics={metrics}"])
    return Result([json.loads(line)["step_ms"] for line in metrics.read_text().splitlines()]).ms


def report_experts(runner: Runner, rounds: int, steps: int, has_bf16: bool) -> None:
    """A short run of each of transformers' settings chooses the one to take turns with."""
    precisions = ["fp32", "bf16"] if has_bf16 else ["fp32"]
    settings = [
        (implementation, precision, blas)
        for implementation in ("eager", "grouped_mm")
        for precision in precisions
        for blas in ("its own BLAS", "OpenBLAS")
    ]
    trials = {setting: peer(setting, WARMUP + 1) for setting in settings}
    print(f"transformers' settings, in ms: {trials}", file=sys.stderr)
    best = min(trials, key=lambda setting: trials[setting])
    pairs = [(ours(runner, precisions[-1], steps), peer(best, steps)) for _ in range(rounds)]
    own_ms, their_ms = (statistics.median(times) for times in zip(*pairs, strict=True))
    print("| Qwen3-MoE | zeropar, ms | transformers, ms | Times as fast | Goal |")
    print("|---|--:|--:|---|--:|")
    print(
        f"| {precisions[-1]}, against {', '.join(best)} | {own_ms:.0f} | {their_ms:.0f} | "
        f"{spread([theirs / own for own, theirs in pairs])} | 2.0 |"
    )


if __name__ == "__main__":
    print(json.dumps(time_transformers(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
