"""Greedy generation with SmolLM2-135M-Instruct on two threads, beside transformers.

As a program, it times transformers with one of its settings, and prints its seconds and its ids.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from runs import Runner, run

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128
QUESTION = "Tell me a long story about a lighthouse keeper and her cat."
Answer = tuple[float, list[int]]  # the seconds from the prompt to the last token, and the new ids


@functools.cache
def pretrained_folder() -> str:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.safetensors"]
    return str(snapshot_download(MODEL, allow_patterns=patterns, ignore_patterns=["*/*"]))


def model_and_prompt() -> tuple[str, list[int]]:
    from transformers import AutoTokenizer

    folder = pretrained_folder()
    messages = [{"role": "user", "content": QUESTION}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return folder, tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids


def time_transformers(attention: str) -> Answer:
    """Like `ours`, it answers twice and times the second answer."""
    import torch
    from transformers import AutoModelForCausalLM

    folder, prompt = model_and_prompt()
    implementation = "sdpa" if attention == "compiled" else attention
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=implementation
    )
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    if attention == "compiled":
        model.forward = torch.compile(model.forward)
    cache = "static" if attention == "compiled" else None
    tokens = torch.tensor([prompt])
    options["attention_mask"] = torch.ones_like(tokens)  # The prompt holds the id of padding.
    for _ in range(2):
        start = time.perf_counter()
        with torch.inference_mode():
            ids = model.generate(tokens, cache_implementation=cache, **options)
    return time.perf_counter() - start, ids[0, len(prompt) :].tolist()


def peer(attention: str) -> Answer:
    """PyTorch keeps its own BLAS, because OpenBLAS is several times slower on single rows."""
    environment = {**os.environ, "LD_PRELOAD": "libtcmalloc_minimal.so.4", "OMP_NUM_THREADS": "2"}
    output, _ = run([sys.executable, __file__, attention], environment)
    seconds, ids = json.loads(output.splitlines()[-1])
    return seconds, ids


def ours(train: Path, folder: str, prompt: list[int], precision: str) -> Answer:
    flags = (
        f"--backend cpu --threads 2 --precision {precision} --generate max_new_tokens={NEW_TOKENS}"
    )
    command, pipe = [str(train), *flags.split(), "--model", folder], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        assert process.stdin and process.stdout
        for _ in range(2):
            start = time.perf_counter()
            print(*prompt, file=process.stdin, flush=True)
            ids = list(map(int, process.stdout.readline().split()))
        return time.perf_counter() - start, ids


def report_generation(runner: Runner, rounds: int) -> None:
    """It takes turns with the faster of transformers' attentions, and with torch.compile."""
    folder, prompt = model_and_prompt()
    train = runner.build / "examples/train"
    trials = {kind: peer(kind)[0] for kind in ("sdpa", "eager")}
    print(f"transformers' settings, in seconds: {trials}", file=sys.stderr)
    print("| Generation | zeropar, tokens/s | transformers | Times as fast | Same text | Goal |")
    print("|---|--:|--:|---|---|--:|")
    for best in (min(trials, key=trials.__getitem__), "compiled"):
        pairs = [(ours(train, folder, prompt, "fp32"), peer(best)) for _ in range(rounds)]
        gains = sorted(theirs[0] / own[0] for own, theirs in pairs)
        own_rate, their_rate = (
            NEW_TOKENS / statistics.median(seconds for seconds, _ in side)
            for side in zip(*pairs, strict=True)
        )
        same = all(own[1] == theirs[1] for own, theirs in pairs)
        print(
            f"| fp32, against {best} | {own_rate:.1f} | {their_rate:.1f} | "
            f"{statistics.median(gains):.2f} ({gains[0]:.2f} to {gains[-1]:.2f}) | "
            f"{'yes' if same else 'NO'} | 2.0 |"
        )


if __name__ == "__main__":
    print(json.dumps(time_transformers(sys.argv[1])))
