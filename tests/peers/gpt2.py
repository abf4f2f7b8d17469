"""Take a pretrained GPT-2 through zeropar and back to transformers and PEFT.

The argument is the `train` program; the tests' programs are in the build folder beside its own.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from peft import AutoPeftModelForCausalLM
from round_trip import ROWS, STEPS, TEXT, TOLERANCE, compare, load, loss_at, require, train
from transformers import AutoTokenizer, logging

PRETRAINED = "distilbert/distilgpt2"
PROMPT = "The meaning of a licence is"


def output_of(program: str, *arguments: object) -> bytes:
    path = Path(sys.argv[1]).parents[1] / "tests" / program
    return subprocess.run([path, *map(str, arguments)], check=True, capture_output=True).stdout


def check_inference(source: Path, model: Any, tokenizer: Any) -> None:
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ids = prompt.input_ids[0].tolist()
    with torch.no_grad():
        logits = model(prompt.input_ids).logits.numpy().ravel()
    greedy = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, len(ids) :].tolist()
    for tp in (1, 2):
        ours = np.frombuffer(output_of("gpt_logits", source, tp, *ids), "<f4")
        error = np.linalg.norm(ours - logits) / np.linalg.norm(logits)
        require(error <= 1e-5, f"the logits at tp={tp} are apart by {error:.1e}")
        made = list(map(int, output_of("example_generate", source, tp, *ids).split()))
        require(made == greedy, f"the greedy text at tp={tp} is {tokenizer.decode(made)!r}")
        print(f"tp={tp}: logits apart by {error:.1e}, and the same {len(made)} greedy tokens")


def check_tuning(source: Path, ids: list[int], scratch: Path, lora: str | None) -> None:
    """A step reports the loss from before its update, so one more step checks the export."""
    exported = scratch / ("adapter" if lora else "model")
    flags = ["--mesh", f"dp={ROWS},tp=2", "--dropout", 0, "--attention-dropout", 0, "--lr", 3e-4]
    flags += ["--lora", lora] if lora else []
    train(source, scratch, *flags, "--steps", STEPS, "--export", exported)
    losses = train(source, scratch, *flags, "--steps", STEPS + 1)
    original = load(source)
    compare(f"{lora or 'all weights'}, imported", losses[0], loss_at(0, original, ids))
    gain = loss_at(STEPS, original, ids) - losses[STEPS]
    require(abs(gain) > 10 * TOLERANCE * losses[STEPS], "it trained too little to tell")
    tuned = AutoPeftModelForCausalLM.from_pretrained(exported).eval() if lora else load(exported)
    compare(f"{lora or 'all weights'}, exported", losses[STEPS], loss_at(STEPS, tuned, ids))


def main() -> None:
    logging.disable_progress_bar()
    files = ["*.json", "*.txt", "*.safetensors"]
    source = Path(snapshot_download(PRETRAINED, allow_patterns=files, ignore_patterns=["*/*"]))
    tokenizer = AutoTokenizer.from_pretrained(source)
    check_inference(source, load(source), tokenizer)
    ids = tokenizer(" ".join(TEXT.read_text().split()[:500])).input_ids
    for lora in [
        "r=8,alpha=64",
        "r=4,alpha=16,rslora,mixer,bias=all,targets=c_attn,trainable=ln_f+h.0.mlp.c_fc",
        "r=4,pissa,bias=lora,targets=attn.c_proj",
        None,
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            np.array(ids, dtype="<u2").tofile(Path(scratch) / "ids.bin")
            check_tuning(source, ids, Path(scratch), lora)
    print("all comparisons passed")


if __name__ == "__main__":
    main()
