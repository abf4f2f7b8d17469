"""Builds the LibTorch examples, and compares their sharded runs with torch::optim::AdamW.

libtorch.py BUILD_FOLDER          on the CPU, with the adapter's tests; the CUDA form is only built
libtorch.py BUILD_FOLDER --cuda   on this machine's GPUs
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SOURCE = Path(__file__).resolve().parent / "libtorch"
TOLERANCE, STATE_AT_STAGE_3 = 1e-5, 0.35


def build(folder: Path, targets: list[str]) -> None:
    options = [
        f"-DCMAKE_PREFIX_PATH={Path(torch.__file__).parent}",
        "-DCMAKE_CXX_FLAGS=-O2 -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror",
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
    ]
    subprocess.run(["cmake", "-S", SOURCE, "-B", folder, *options], check=True, stdout=sys.stderr)
    command = ["cmake", "--build", folder, "--parallel", str(os.cpu_count()), "--target", *targets]
    subprocess.run(command, check=True, stdout=sys.stderr)


def train(command: list[str], mode: str) -> tuple[torch.Tensor, list[torch.Tensor], str]:
    """Each step's loss and norm, the final weights, and all that it printed."""
    environment = os.environ | {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        saved = f"{folder}/weights.pt"
        output = subprocess.check_output(
            [*command, mode, saved], env=environment, text=True, timeout=300
        )
        weights = list(torch.load(saved, weights_only=False))
    curve = [[float(a), float(b)] for a, b in re.findall(r"loss (\S+) norm (\S+)", output)]
    return torch.tensor(curve, dtype=torch.float64), weights, output


def compare(launcher: list[str], program: Path, layouts: list[tuple[int, str]]) -> None:
    """The launcher takes the number of processes last."""
    curve, weights, _ = train([*launcher, "1", str(program)], "alone")
    assert len(curve) == 6 and curve[-1, 0] < curve[0, 0] and weights
    whole_state = 16 * sum(tensor.numel() for tensor in weights)
    for ranks, stage in layouts:
        own_curve, own_weights, output = train([*launcher, str(ranks), str(program)], stage)
        steps = float((own_curve / curve - 1).abs().max())
        pairs = list(zip(own_weights, weights, strict=True))
        apart = max(float((own - theirs).norm() / theirs.norm()) for own, theirs in pairs)
        largest = max(float((own - theirs).abs().max()) for own, theirs in pairs)
        held = int(output.split()[-2]) / whole_state
        print(
            f"stage {stage} on {ranks} ranks: {held:.3f} of the model's state; "
            f"losses and norms apart by {steps:.1e}, each tensor by {apart:.1e} of its norm, "
            f"and no weight by over {largest:.1e}"
        )
        assert steps <= TOLERANCE and apart <= TOLERANCE
        assert (ranks, stage) != (4, "3") or held <= STATE_AT_STAGE_3


def main() -> None:
    folder = Path(sys.argv[1])
    on_cuda = folder / "examples/libtorch_cuda_trainer"
    if sys.argv[2:] == ["--cuda"]:
        build(folder, [on_cuda.name])
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
        ranks = min(torch.cuda.device_count(), 4)
        compare([*torchrun, "--nproc-per-node"], on_cuda, [(ranks, "2"), (ranks, "3")])
    else:
        build(folder, ["all"])
        for program in ("adapter_tests", "api_stage_3"):
            subprocess.run([folder / program], check=True, timeout=300)
        layouts = [(2, "0"), (4, "1"), (4, "2"), (4, "3")]
        compare(["mpirun", "--oversubscribe", "-np"], folder / "examples/libtorch_trainer", layouts)
        if on_cuda.exists():
            started = subprocess.run([on_cuda], capture_output=True, text=True, timeout=60)
            assert started.stderr.startswith("usage"), started.stderr
        print("the CUDA form", "links and loads" if on_cuda.exists() else "was not built")
    print("all comparisons passed")


if __name__ == "__main__":
    main()
