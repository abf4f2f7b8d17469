"""The examples' vision transformer and Whisper give transformers' gradients on real weights.

The reference is transformers in float64. Gradients must be within 1e-4 of it, or as near as
transformers' own in fp32: Whisper's 1,500 positions magnify rounding beyond 1e-4.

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


def distance(gradients, exact):
    """As pretrained_gradients.cpp measures it."""
    floor = 1e-3 * sum(value.norm() ** 2 for value in exact.values()) ** 0.5
    return max(float((gradients[k] - v).norm() / (v.norm() + floor)) for k, v in exact.items())


def main():
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    program = Path(sys.argv[1]).parents[1] / "tests" / "pretrained_gradients"
    for kind, (name, architecture) in MODELS.items():
        folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
        with tempfile.NamedTemporaryFile(suffix=".safetensors") as reference:
            rounded = write_reference(architecture.from_pretrained(folder), 1, reference.name)
            exact = write_reference(
                architecture.from_pretrained(folder).double(), 1, reference.name
            )
            theirs = distance(rounded, exact)
            print(f"{name}: transformers in fp32 is {theirs:.1e} from float64", flush=True)
            bound = max(1e-4, theirs)
            subprocess.run([program, kind, folder, reference.name, str(bound)], check=True)


if __name__ == "__main__":
    main()
