"""The examples' vision transformer and Whisper give transformers' gradients on real weights.

The argument is the `train` program; the tests' programs are in the build folder beside its own.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from pretrained_reference import write_reference
from transformers import ViTForImageClassification, WhisperForConditionalGeneration, logging

MODELS = {
    "vit": ("google/vit-base-patch16-224", ViTForImageClassification),
    "whisper": ("openai/whisper-tiny", WhisperForConditionalGeneration),
}


def main():
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    program = Path(sys.argv[1]).parents[1] / "tests" / "pretrained_gradients"
    for kind, (name, architecture) in MODELS.items():
        folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
        with tempfile.NamedTemporaryFile(suffix=".safetensors") as reference:
            write_reference(architecture.from_pretrained(folder), 1, reference.name)
            subprocess.run([program, kind, folder, reference.name], check=True)


if __name__ == "__main__":
    main()
