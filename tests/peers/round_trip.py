"""Take models from transformers through the `train` program named as the argument, and back.

A step reports the loss from before its update. So the first step must give transformers' loss of
the source model, and the step after STEPS updates that of a model exported after STEPS.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    MistralConfig,
    Qwen2Config,
    logging,
)

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[2] / "LICENSE"
STEPS, ROWS, SEQ = 2, 2, 48
TOLERANCE = 1e-4  # relative, as promised between layouts in fp32


def require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {message}")


def load(folder: Path, dtype: Any = torch.float32) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        output_loading_info=True,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    require(not any(report.values()), f"transformers reports {report} for {folder}")
    return model


def loss_at(step: int, model: Any, ids: list[int]) -> float:
    tokens = torch.tensor(ids[step * ROWS * SEQ : (step + 1) * ROWS * SEQ + 1])
    with torch.no_grad():
        logits = model(tokens[:-1].view(ROWS, SEQ)).logits
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:]))


def compare(what: str, ours: float, theirs: float) -> None:
    error = abs(ours - theirs) / theirs
    print(f"{what}: zeropar {ours:.6f}, transformers {theirs:.6f}, apart by {error:.1e}")
    require(error <= TOLERANCE, f"{what} differs by more than {TOLERANCE}")


def train(source: Path, scratch: Path, *flags: object) -> list[float]:
    """The loss of each step."""
    metrics = scratch / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    fixed = f"--seq {SEQ} --no-shuffle --zero 3 --precision fp32 --backend cpu".split()
    files = ["--model", source, "--data", scratch / "ids.bin", "--metrics", metrics]
    command = [sys.argv[1], *fixed, *map(str, [*files, *flags])]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]


def round_trip(name: str, source: Path, ids: list[int], scratch: Path, *flags: object) -> Path:
    exported = scratch / "exported"
    np.array(ids, dtype="<u2").tofile(scratch / "ids.bin")
    losses = train(source, scratch, *flags, "--steps", STEPS + 1)
    train(source, scratch, *flags, "--steps", STEPS, "--export", exported)

    original = load(source)
    compare(f"{name}, imported", losses[0], loss_at(0, original, ids))
    untrained = loss_at(STEPS, original, ids)
    require(
        abs(untrained - losses[STEPS]) > 10 * TOLERANCE * untrained,
        f"{name} trained too little to tell the export from the source",
    )
    tuned = load(exported)
    family = original.config.get_text_config().model_type
    require(tuned.config.model_type == family, f"{name} came back as {tuned.config.model_type}")
    compare(f"{name}, exported", losses[STEPS], loss_at(STEPS, tuned, ids))
    return exported


def pretrained() -> Path:
    patterns = ["*.json", "*.txt", "*.safetensors"]
    return Path(snapshot_download(PRETRAINED, allow_patterns=patterns, ignore_patterns=["*/*"]))


def check_pretrained(scratch: Path) -> None:
    source = pretrained()
    text = " ".join(TEXT.read_text().split()[:1000])
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(text).input_ids
    exported = round_trip(PRETRAINED, source, ids, scratch, "--mesh", f"dp={ROWS}", "--lr", 1e-4)
    carried = AutoTokenizer.from_pretrained(exported)
    require(carried(text).input_ids == ids, "the exported tokenizer gives other ids")
    require(carried.chat_template == tokenizer.chat_template, "the chat template was lost")


def check_random(config: Any, dtype: str, scratch: Path) -> None:
    """Also exports in `dtype`, which must round as PyTorch does."""
    name, source = config.model_type, scratch / "source"
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in key else 0.0, 0.2)
    model.save_pretrained(source)
    ids = torch.randint(8, ((STEPS + 1) * ROWS * SEQ + 1,)).tolist()
    flags = ["--mesh", f"dp={ROWS},tp=2", "--lr", 1e-2]
    exported = round_trip(name, source, ids, scratch, *flags)

    narrow = {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    expected = {key: value.to(narrow) for key, value in load(exported).state_dict().items()}
    flags += ["--steps", STEPS, "--export", exported, "--export-dtype", dtype, "--overwrite"]
    train(source, scratch, *flags)
    torch.testing.assert_close(load(exported, "auto").state_dict(), expected, rtol=0, atol=0)
    print(f"{name}, exported in {dtype}: the same values")


def main() -> None:
    logging.disable_progress_bar()
    torch.manual_seed(0)
    sizes: dict[str, Any] = {
        "vocab_size": 101,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    for config, dtype in [
        (Qwen2Config(**sizes, tie_word_embeddings=True), "bf16"),
        (MistralConfig(**sizes, head_dim=12, sliding_window=SEQ), "fp16"),
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            check_random(config, dtype, Path(scratch))
    with tempfile.TemporaryDirectory() as scratch:
        check_pretrained(Path(scratch))
    print("all comparisons passed")


if __name__ == "__main__":
    main()
