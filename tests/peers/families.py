"""Take the tiny folder of each family through the `train` program named as the argument, and back.

Its export must give the trained loss in transformers, and its adapter in PEFT. An adapter that PEFT
made must give PEFT's loss in `train`.
"""

import shutil
import tempfile
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from round_trip import ROWS, SEQ, STEPS, compare, load, loss_at, round_trip, train
from transformers import logging

FIXTURES = Path(__file__).parents[1] / "fixtures/families"
# Only the eager attention has Gemma's caps.
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def check_adapters(name, source, ids, scratch, flags):
    adapter = scratch / "adapter"
    tuning = [*flags, "--lora", "r=4,alpha=16"]
    losses = train(source, scratch, *tuning, "--steps", STEPS + 1)
    train(source, scratch, *tuning, "--steps", STEPS, "--export", adapter)
    tuned = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32, **EAGER)
    compare(f"{name}, adapter exported", losses[STEPS], loss_at(STEPS, tuned, ids))

    targets = ["q_proj", "v_proj", "qkv_proj", "o_proj"]
    theirs = get_peft_model(
        load(source), LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    theirs.save_pretrained(scratch / "theirs")
    first = train(source, scratch, *flags, "--adapter", scratch / "theirs", "--steps", 1)[0]
    compare(f"{name}, adapter imported", first, loss_at(0, theirs, ids))


def main():
    logging.disable_progress_bar()
    torch.manual_seed(0)
    ids = torch.randint(8, ((STEPS + 1) * ROWS * SEQ + 1,)).tolist()
    folders = [folder for folder in sorted(FIXTURES.iterdir()) if folder.name != "gemma"]
    for folder in [*folders, FIXTURES / "gemma3_text/with_images"]:
        with tempfile.TemporaryDirectory() as name:
            scratch, source = Path(name), Path(name) / "source"
            source.mkdir()
            for file in "config.json", "model.safetensors":
                shutil.copy(folder / file, source)
            flags = ["--mesh", f"dp={ROWS},tp=4", "--lr", 1e-2, "--threads", 1]
            if folder.name in ("mixtral", "qwen3_moe"):
                flags += ["--experts", "balance=0"]
            round_trip(folder.name, source, ids, scratch, *flags)
            check_adapters(folder.name, source, ids, scratch, flags)
    print("all comparisons passed")


if __name__ == "__main__":
    main()
