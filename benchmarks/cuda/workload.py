"""The training job that on_gpu.py times and by_kernel.py profiles: a Llama in bf16 on one GPU.

The environment can change it. MODEL is the vocabulary, the hidden and intermediate sizes, and the
numbers of layers, heads and key heads. SEQ, MICRO_BATCH and STEPS are one number each.
"""

import array
import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

# These steps fill the caches, check the vendor's kernels and record the graph, so none is timed.
WARMUP = 4


class Failure(Exception):
    """A run gave no figure. The text says why, in one line."""


def numbers(name: str, default: str) -> list[int]:
    words, count = (os.environ.get(name) or default).split(), len(default.split())
    if len(words) != count or not all(word.isdecimal() and int(word) > 0 for word in words):
        sys.exit(f'{name} is "{" ".join(words)}"; write it like "{default}"')
    return [int(word) for word in words]


def default_micro_batch() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        mebibytes = min(map(int, subprocess.check_output(query, text=True).split()))
    except (OSError, ValueError, subprocess.CalledProcessError):
        return 2
    return 8 if mebibytes > 70000 else 2


@dataclass(frozen=True)
class Workload:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    seq: int
    micro_batch: int
    steps: int

    @classmethod
    def from_environment(cls) -> "Workload":
        workload = cls(
            *numbers("MODEL", "128256 2048 8192 16 32 8"),
            *numbers("SEQ", "2048"),
            *numbers("MICRO_BATCH", str(default_micro_batch())),
            *numbers("STEPS", "16"),
        )
        if workload.steps <= WARMUP:
            sys.exit(f"STEPS must be more than {WARMUP}, since that many are not timed")
        return workload

    @property
    def tokens(self) -> int:
        return self.micro_batch * self.seq

    @property
    def weights(self) -> int:
        """The number of weights in matrix products. The head shares the embedding's."""
        key_width = self.kv_heads * (self.hidden // self.heads)
        layer = 2 * self.hidden + 2 * key_width + 3 * self.intermediate
        return self.hidden * (self.layers * layer + self.vocabulary)

    @property
    def flops(self) -> int:
        """A step's useful work: 6 per weight and token, and causal attention's 6 half products."""
        return self.tokens * 6 * (self.weights + self.layers * self.hidden * self.seq)

    def train_command(self, train: Path, folder: Path) -> list[str]:
        """Writes the model's config and the data into the folder."""
        config = {
            "model_type": "llama",
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": self.seq,
            "tie_word_embeddings": True,
        }
        (folder / "model").mkdir(exist_ok=True)
        (folder / "model/config.json").write_text(json.dumps(config))
        # Every step sees the same batch, so the loss must fall. The file outlasts the run, because
        # the end of an epoch makes the host wait for the GPU.
        batch = random.Random(0).choices(range(min(self.vocabulary, 1 << 16)), k=self.tokens)
        (folder / "tokens.bin").write_bytes(array.array("H", batch).tobytes() * (self.steps + 2))
        return [
            str(train),
            *("--backend", "cuda", "--precision", "bf16", "--lr", "1e-4", "--no-shuffle"),
            *("--model", str(folder / "model"), "--data", str(folder / "tokens.bin")),
            *("--seq", str(self.seq), "--micro-batch", str(self.micro_batch)),
            *("--steps", str(self.steps)),
        ]


def run(command: list[str], seconds: float) -> str:
    """Returns what the command printed, and copies that to standard error for the log."""
    print("$", *command, file=sys.stderr, flush=True)
    # A pipe would stay open as long as any worker process that a killed command left behind.
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.call(command, stdout=output, stderr=output, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise Failure(f"it took more than {seconds:.0f} s") from None
        except OSError as error:
            raise Failure(f"cannot start {command[0]}: {error.strerror}") from None
        finally:
            output.seek(0)
            text = output.read().decode(errors="replace")
            print(text, end="", file=sys.stderr, flush=True)
    if status < 0:
        raise Failure(f"it was ended by signal {-status}")
    if status > 0:
        raise Failure(text.strip().rpartition("\n")[2] or f"its status was {status}")
    return text
