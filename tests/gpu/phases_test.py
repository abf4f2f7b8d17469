"""phases_test.py SIMULATED_TRAIN SIMULATED_TESTS: tests/run.sh --gpu against the simulator.

train, the GPU tests and ctest are real. The build, PyTorch and NVIDIA's tools are mocks.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TRAIN, GPU_TESTS = (Path(argument).resolve() for argument in sys.argv[1:3])

# Each of two layers has 64 * (64 + 64 + 32 + 32 + 3 * 96) weights, and the head has 64 * 64.
JOB = {"MODEL": "64 64 96 2 2 1", "SEQ": "8", "MICRO_BATCH": "2", "STEPS": "7"}
WEIGHTS, TOKENS = 65536, 16
FLOPS = TOKENS * (6 * WEIGHTS + 6 * 2 * 64 * 8)
PEAK = 0.001

# It stands in for train or for PyTorch, and copies the file named by its --attention to --metrics.
REPLAY = """
echo "a model on GPU 0 (NVIDIA H100 PCIe, sm_90, 81000 MiB)"
while (($#)); do
  case $1 in --attention) attention=$2 ;; --metrics) metrics=$2 ;; esac
  shift
done
[[ -z $metrics ]] || cat "$0.$attention" >"$metrics"
"""


def rows(output: str) -> list[list[str]]:
    return [line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("| ")]


def is_running(process: int) -> bool:
    try:
        return "zombie" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False


class Phases(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.mock("bin/nvidia-smi", "echo a GPU")
        self.mock("bin/cmake", f'echo "$*" >>{self.folder}/cmake.log; echo cmake version 3.25')
        self.mock("bin/nsys", "echo no profiler here; exit 1")
        self.mock("peer", REPLAY)
        self.record("peer.cudnn", [5000, 900, 900, 900, 1000.5, 99.5, 120.0])
        self.record("peer.flash", [5000, 900, 900, 900, 95.0, 96.0, 1100.0])
        self.mock("build/examples/train", f'exec "{TRAIN}" "$@"')
        self.mock("build/tests/gpu_tests", f'exec "{GPU_TESTS}" "$@" "--test-case=CUDA Clear*"')
        (self.folder / "build/CMakeCache.txt").write_text(
            f"CUDAToolkit_BIN_DIR:PATH={self.folder}/bin\n"
        )
        (self.folder / "build/cudnn-frontend").mkdir()
        shutil.copy(
            ROOT / "cmake/requirements-cudnn.txt",
            self.folder / "build/cudnn-frontend/requirements.txt",
        )

    def mock(self, name: str, script: str) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/usr/bin/env bash\n{script}\n")
        path.chmod(0o755)

    def record(self, name: str, times: list[float], fall: float = 0.1) -> None:
        steps = [
            {"loss": 5 - fall * step, "step_ms": ms, "epoch": 1, "statistics": {"loss": 9}}
            for step, ms in enumerate(times)
        ]
        (self.folder / name).write_text("".join(json.dumps(step) + "\n" for step in steps))

    def add_tests(self, labels: str, commands: dict[str, str]) -> None:
        with (self.folder / "build/CTestTestfile.cmake").open("a") as file:
            for name, command in commands.items():
                properties = f'LABELS "{labels}" SKIP_RETURN_CODE 77'
                file.write(f"add_test({name} bash -c [[{command}]])\n")
                file.write(f"set_tests_properties({name} PROPERTIES {properties})\n")

    def run_phases(self, *phases: str, status: int = 0, **settings: str) -> str:
        environment = {
            **os.environ,
            **JOB,
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
            "OUT": "",
            "PEAK_TFLOPS": str(PEAK),
            "ZEROPAR_GPU_BUILD": str(self.folder / "build"),
            "ZEROPAR_PEER_PYTHON": str(self.folder / "peer"),
            **settings,
        }
        result = subprocess.run(
            [str(ROOT / "tests/run.sh"), "--gpu", *phases],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.assertEqual(result.returncode, status, result.stdout)
        return result.stdout

    def built(self) -> list[str]:
        return re.findall(r"--target (.*)", (self.folder / "cmake.log").read_text())

    def test_speed_gives_figures_that_agree(self) -> None:
        output = self.run_phases("speed")
        self.assertEqual(self.built(), ["train"])
        self.assertRegex(output, r"(?s)train --check: passed.*\| zeropar \|")
        self.assertIn(f"{WEIGHTS} weights", output)
        table = [row for row in rows(output) if row[0] in ("zeropar", "PyTorch")]
        self.assertEqual(len({tuple(row[:3]) for row in table}), 8)
        for *_, ms, rate, tflops, share, _ in table:
            seconds = float(ms) / 1000
            self.assertAlmostEqual(float(rate), TOKENS / seconds, delta=1 + float(rate) / 100)
            self.assertAlmostEqual(float(tflops) * 1e12 * seconds / FLOPS, 1, delta=0.01)
            exact_share = 100 * float(tflops) / PEAK
            self.assertAlmostEqual(float(share[:-1]), exact_share, delta=0.06 + exact_share / 1000)

        # The first run's row has the median of the steps that train itself printed.
        log = (self.folder / "build/logs/speed.log").read_text()
        self.assertIn(" | ".join(table[0]), log)
        timing = log[log.index("--attention cudnn --capture") :]
        rates = sorted(map(int, re.findall(r"step [567]/7 .* (\d+) tokens/s", timing)[:3]))
        self.assertAlmostEqual(int(table[0][4]), rates[1], delta=1)
        self.assertIn(f"step 7/7  loss {table[0][7]}", timing)

    def test_speed_compares_times_as_numbers(self) -> None:
        self.mock("build/examples/train", REPLAY)
        self.record("build/examples/train.cudnn", [1, 1, 1, 1, 80.0, 9.0, 700.0])
        self.record("build/examples/train.builtin", [1, 1, 1, 1, 100.0, 100.0, 100.0])
        output = self.run_phases("speed", PEAK_TFLOPS="")
        self.assertEqual(
            [row[3] for row in rows(output)[1:5]], ["80.00", "120.00", "100.00", "96.00"]
        )
        self.assertIn("1.20 times as fast", output)
        self.assertIn("of 756 TFLOP/s", output)

    def test_speed_goes_on_after_a_failure(self) -> None:
        self.mock("build/examples/train", f"[[ $1 != --check ]] || exit 1\n{REPLAY}")
        self.record("build/examples/train.cudnn", [1] * 7, fall=0)
        self.record("build/examples/train.builtin", [48] * 7)
        (self.folder / "peer.cudnn").unlink()
        output = self.run_phases("speed", status=1, OUT=str(self.folder / "out"))
        self.assertIn("| zeropar | cudnn | captured | failed: the model does not learn", output)
        self.assertRegex(output, r"\| PyTorch \| cudnn \| default \| failed: .*No such file")
        self.assertIn("2.00 times as fast", output)
        self.assertTrue(output.endswith("FAILED: train --check\nFAILED: timing\n"), output)
        self.assertIn("2.00 times as fast", (self.folder / "out/speed.log").read_text())

    def test_tests_are_shared_between_two_phases(self) -> None:
        gpu_tests = self.folder / "build/tests/gpu_tests"
        self.add_tests("gpu", {"gpu.one": f"{gpu_tests} 1", "gpu.many": f"{gpu_tests} 99"})
        self.add_tests("train;gpu", {"gpu.check": "true"})
        self.add_tests("gpusim", {"gpusim.one": "false"})
        output = self.run_phases("tests", "programs")
        self.assertEqual(self.built(), ["gpu_tests", "train"])
        self.assertEqual(
            re.findall(r"^(== \w+|gpu\.\w+: \w+)", output, re.M),
            [
                "== tests",
                "gpu.one: passed",
                "gpu.many: skipped",
                "== programs",
                "gpu.check: passed",
            ],
        )
        self.assertRegex(
            (self.folder / "build/logs/tests.log").read_text(), r"cases: +1 \| +1 pass"
        )

    def test_a_phase_that_skips_every_test_fails(self) -> None:
        self.add_tests("gpu", {"gpu.one": "exit 77", "gpu.two": "exit 77"})
        output = self.run_phases("tests", status=1)
        self.assertTrue(
            output.endswith("Skipped: gpu.one\nSkipped: gpu.two\nFAILED: tests\n"), output
        )

    def test_a_hang_ends_at_the_limit_with_its_processes(self) -> None:
        self.add_tests(
            "gpu",
            {"gpu.hangs": f"sleep 600 & echo $! >{self.folder}/pid; wait", "gpu.next": "true"},
        )
        output = self.run_phases("tests", status=1, ZEROPAR_GPU_STEP_SECONDS="4")
        self.assertRegex(output, r"(?s)gpu.hangs: FAILED at its time limit.*gpu.next: passed")
        sleeper, deadline = int((self.folder / "pid").read_text()), time.monotonic() + 10
        while is_running(sleeper):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.1)

    def test_sanitizer_names_the_tool_that_objects(self) -> None:
        self.mock(
            "bin/compute-sanitizer",
            '[[ $* != *racecheck* ]] || { echo "a hazard"; exit 1; }\n'
            "while [[ $1 == --* ]]; do shift 2; done\n"
            'if [[ $1 == */train ]]; then set -- "$@" --seq 4 --steps 1; fi\n'
            'exec "$@"',
        )
        output = self.run_phases("sanitizer", status=1)
        self.assertEqual(len(re.findall(r"check of .*: passed", output)), 4, output)
        self.assertIn("    a hazard\n", output)
        self.assertTrue(output.endswith("\nFAILED: racecheck of the kernels\n"), output)

    def test_libtorch_needs_a_python_that_has_it(self) -> None:
        self.mock("peer", "exit 1")
        self.assertIn("Skipped: libtorch", self.run_phases("libtorch"))
        self.mock("peer", '[[ $1 == -c ]] || { echo "$*"; exit 1; }')
        self.assertRegex(self.run_phases("libtorch", status=1), r"libtorch\.py \S+ --cuda\n")

    def test_profile_adds_up_to_the_step(self) -> None:
        output = self.run_phases("profile")
        self.assertIn("nsys gave no table: no profiler here", output)
        for attention, text in zip(("cudnn", "builtin"), output.split("With --")[1:], strict=True):
            self.assertTrue((self.folder / f"build/logs/trace-{attention}.json").exists())
            *parts, step = rows(text)[1:]
            self.assertIn(["AttentionBackward", "2"], [part[:2] for part in parts])
            self.assertAlmostEqual(
                sum(float(part[2]) for part in parts), float(step[2]), delta=0.05
            )
            self.assertGreaterEqual(float(parts[-1][2]), 0)  # No time is counted twice.

    def test_what_cannot_start_says_why(self) -> None:
        self.assertIn("no phase sped", self.run_phases("speed", "sped", status=2))
        self.mock(
            "bin/cmake", '[[ $1 != --build ]] || { echo "x.cu: error: y"; exit 1; }; echo 3.25'
        )
        self.assertRegex(
            self.run_phases("speed", status=1), r"(?s)x.cu: error: y.*FAILED: build of"
        )
        self.mock("bin/nvidia-smi", "echo no driver; exit 9")
        self.assertIn("nvidia-smi fails: no driver", self.run_phases("speed", status=1))


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *sys.argv[3:]])
