"""What the Python tests of train share. Their arguments are the program, the fixtures, and
perhaps "cuda", for the runs that name MACHINE."""

import json
import os
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

TRAIN, FIXTURES = str(Path(sys.argv[1]).resolve()), Path(sys.argv[2]).resolve()
BACKEND = sys.argv.pop(3) if sys.argv[3:4] == ["cuda"] else "cpu"
MACHINE = f"--backend {BACKEND}" + " --share-device" * (BACKEND == "cuda")
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}
if BACKEND == "cpu":
    ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = ""
LLAMA = "--model M --data ids.bin --seq 8"
GPT = "--model G --data ids.bin --seq 8"


def metrics(path):
    """Without the times, which differ from run to run."""
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()]
    return [{key: value for key, value in line.items() if key != "step_ms"} for line in lines]


def column(path, key):
    return [line[key] for line in metrics(path)]


def checkpoints(folder):
    return sorted(Path(folder).glob("*-step-*"))


def steps_in(folder):
    return [int(path.name.split("-")[-1]) for path in checkpoints(folder)]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def visible(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def edit_json(path, **changes):
    Path(path).write_text(json.dumps({**json.loads(Path(path).read_text()), **changes}))


class TrainCase(unittest.TestCase):
    """Each test runs in a new folder, with a Llama in M, a GPT-2 in G and two token files."""

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, "/")
        os.chdir(folder.name)
        for name, source in (("M", "llama_biased"), ("G", "gpt/gpt2")):
            os.mkdir(name)
            for file in ("config.json", "model.safetensors"):
                shutil.copy(FIXTURES / source / file, name)
        for name, shift in (("ids.bin", 0), ("other.bin", 5)):
            ids = [(i * i + i // 3 + shift) % 19 for i in range(321)]
            Path(name).write_bytes(struct.pack(f"<{len(ids)}H", *ids))

    def attempt(self, command):
        arguments = [TRAIN, "--threads", "1", *shlex.split(command)]
        return subprocess.run(
            arguments, env=ENVIRONMENT, capture_output=True, text=True, errors="replace"
        )

    def train(self, command, status=0):
        result = self.attempt(command)
        self.assertEqual(result.returncode, status, f"train {command}\n{result.stderr}")
        return result.stdout

    def refuses(self, command, *parts):
        result = self.attempt(command)
        self.assertEqual(result.returncode, 1, f"train {command}\n{result.stdout}")
        for part in parts:
            self.assertIn(part, result.stderr.splitlines()[-1])
        return result

    def refuses_before_training(self, command, *parts):
        self.assertNotRegex(self.refuses(command, *parts).stdout, r"step \d+/")

    def start(self, command, log):
        """Returns the process once it has logged a step."""
        arguments = [TRAIN, "--threads", "1", "--metrics", log, *shlex.split(command)]
        process = subprocess.Popen(arguments, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        while not (os.path.exists(log) and os.path.getsize(log) > 0):
            self.assertIsNone(process.poll())
            time.sleep(0.01)
        return process

    def stop_after_one_step(self, command, folder):
        os.makedirs(folder, exist_ok=True)
        Path(folder, "STOP").touch()
        self.train(command, status=75)

    def validation_loss(self, command):
        output = self.train(f"{command} --steps 0 --seq 8 --precision fp32 --eval-data other.bin")
        return float(output.split("validation at step")[1].split("loss")[1].split()[0])


def main():
    probe = [TRAIN, "--backend", BACKEND, "--steps", "0"]
    if (
        BACKEND == "cuda"
        and "needs a GPU" in subprocess.run(probe, capture_output=True, text=True).stderr
    ):
        sys.exit(77)
    unittest.main(argv=sys.argv[:1] + sys.argv[3:])
