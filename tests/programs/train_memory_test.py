"""FP8, Muon, 16-bit moments and the disk, from train's flags."""

import json
import os
from pathlib import Path

from train_case import BACKEND, ENVIRONMENT, LLAMA, MACHINE, TrainCase, column, main, metrics

ENVIRONMENT["GPUSIM_COMPUTE_CAPABILITY"] = "90"
DISK = "--zero 3 --offload optimizer,param,gradient --offload-path disk"


class Memory(TrainCase):
    def test_fp8_resumes_exactly_and_stays_near_bf16(self):
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = {"model_type": "llama", "vocab_size": 19, "num_hidden_layers": 1, **sizes}
        os.mkdir("even")
        Path("even/config.json").write_text(json.dumps(config))
        job = f"{MACHINE} --model even --data ids.bin --seq 8 --steps 3 --accum 2"
        if "sm_89" in self.attempt(f"{job} --precision fp8 --steps 0").stderr:
            self.skipTest("this GPU has no FP8")
        self.train(f"{job} --precision bf16 --metrics wide")
        self.assertIn("FP8", self.train(f"{job} --precision fp8 --metrics whole"))
        self.stop_after_one_step(f"{job} --precision fp8 --metrics parts --save saved", "saved")
        self.train(f"{MACHINE} --resume saved")
        self.assertEqual(metrics("parts"), metrics("whole"))
        self.assertNotEqual(column("whole", "loss"), column("wide", "loss"))
        for narrow, wide in zip(column("whole", "loss"), column("wide", "loss"), strict=True):
            self.assertAlmostEqual(narrow, wide, delta=0.01 * wide)
        said = self.train(f"{MACHINE} --resume saved --steps 4 --precision bf16 --state-dtype bf16")
        self.assertIn("fp8.enabled changes from true to false", said)
        self.assertIn("state_dtype changes", said)
        self.train(f"{job} --precision fp8 --check")

    def test_fp8_names_what_it_cannot_take(self):
        self.refuses_before_training(f"{LLAMA} --precision fp8", "multiples of 16", ".weight")
        self.refuses_before_training(f"{LLAMA} --precision fp8 --amp O1", "--amp")
        self.refuses_before_training(f"{LLAMA} --precision fp32 -o fp8.enabled=true", "bf16")

    def test_a_killed_job_leaves_nothing_on_the_disk_and_its_checkpoint_goes_on(self):
        job = f"{MACHINE} {LLAMA} --optimizer muon --state-dtype bf16 --precision fp32"
        self.train(f"{job} {DISK} --steps 3 --metrics whole")
        killed = self.start(f"{job} {DISK} --steps 100000", "log")
        self.stop_after_one_step(f"{job} {DISK} --steps 3 --metrics parts --save saved", "saved")
        killed.kill()
        killed.wait()
        self.assertEqual(os.listdir("disk"), [])
        # A GPU's own update rounds otherwise than its host's.
        self.train(f"{MACHINE} --resume saved" + " --offload none" * (BACKEND == "cpu"))
        self.assertEqual(metrics("parts"), metrics("whole"))
        self.refuses_before_training(f"{LLAMA} --offload-path disk", "requires --offload")

    def test_naming_what_to_offload_keeps_the_disk(self):
        self.train(f"{LLAMA} {DISK} --steps 1 --save saved")
        said = self.train("--resume saved --steps 2 --offload optimizer")
        self.assertIn(f"with offload to {Path('disk').absolute()}", said)
        self.assertIn("offload_gradient.device changes", said)

    def test_a_short_run_decays_too(self):
        self.train(f"{LLAMA} --steps 5 --lr 0.5 --decay wsd --metrics log")
        self.assertEqual(column("log", "lr"), [0.5, 0.5, 0.5, 0.5, 0.25])


if __name__ == "__main__":
    main()
