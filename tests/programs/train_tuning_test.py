"""train --dpo, LoRA on a table and its head, accuracy and --generate."""

import math
import subprocess
from pathlib import Path

from example_files import examples, random_layouts, write
from train_case import BACKEND, ENVIRONMENT, MACHINE, TRAIN, TrainCase, main, metrics

PAIRS = "--data pairs.bin --seq 16 --precision fp32"
DPO = f"{PAIRS} --dpo beta=0.5"


class Tuning(TrainCase):
    def setUp(self):
        super().setUp()
        write("pairs", examples(12))
        write("pairs.rejected", examples(12, seed=1))

    def figures(self, flags):
        """Those of the second step on all the data, and of the validation after it."""
        self.train(
            f"{flags} --epochs 2 --optimizer sgd --lr 0.1 --eval-data pairs.bin --metrics log"
        )
        last = metrics("log")[1]
        named = {
            **last.get("statistics", {}),
            **{f"eval {k}": v for k, v in last["eval_statistics"].items()},
        }
        return {key: last[key] for key in ("loss", "grad_norm", "eval_loss")} | named

    def check_layouts(self, job, layouts):
        expected = self.figures(f"{job} --backend cpu --micro-batch 24")
        for layout in layouts:
            with self.subTest(job=job, layout=layout):
                figures = self.figures(f"{job} {MACHINE} {layout}")
                self.assertEqual(figures.keys(), expected.keys())
                for key, value in expected.items():
                    self.assertAlmostEqual(figures[key], value, delta=2e-5 * max(1, value), msg=key)
        return expected

    def test_dpo_agrees_with_one_rank_under_random_layouts(self):
        figures = self.check_layouts(f"--model M {DPO}", random_layouts())
        self.assertLess(figures["eval_loss"], figures["loss"])
        self.assertLess(figures["loss"], math.log(2) - 0.01)
        self.assertGreater(figures["eval rewards/accuracies"], 0.5)
        self.check_layouts(f"--model G {DPO} --lora r=2", random_layouts()[:1])

    def test_adapters_of_a_table_and_a_head_agree_with_one_rank(self):
        for lora in ("targets=wte+wpe,tying=adapter", "targets=lm_head+c_proj,lora_bias"):
            job = f"--model G {PAIRS} --lora r=2,{lora}"
            self.assertIn("eval accuracy", self.check_layouts(job, random_layouts()[:1]))

    def test_a_resume_keeps_the_reference_and_a_new_run_takes_another(self):
        for job in (f"--model M {DPO}", f"--model G {DPO} --lora r=2,trainable=wte"):
            folder = job.split()[1] + "-saved"
            job += f" {MACHINE} --steps 5 --lr 1e-2 --eval-split 0.25"
            self.train(f"{job} --metrics whole {'--capture' * (BACKEND == 'cuda')}")
            self.stop_after_one_step(f"{job} --metrics parts --save {folder}", folder)
            self.train(f"--resume {folder}")
            self.assertEqual(metrics("parts"), metrics("whole"))
            self.train(f"--resume {folder} --weights-only {DPO} --steps 1 --metrics anew")
            self.assertAlmostEqual(metrics("anew")[0]["loss"], math.log(2), delta=1e-6)
            self.train(f"--resume {folder} --weights-only {PAIRS} --steps 1")

    def test_an_export_holds_no_reference(self):
        self.train(f"--model M {DPO} --steps 1 --export whole")
        self.train(f"--model M {DPO} --steps 1 --lora r=2,dropout=0 --lr 0.1 --export adapter")
        for path in ("whole/model.safetensors", "adapter/adapter_model.safetensors"):
            self.assertNotIn(b"reference", Path(path).read_bytes())
        # A loaded adapter is part of the next run's reference.
        self.train(f"--model M --adapter adapter {DPO} --steps 1 --metrics log")
        self.assertAlmostEqual(metrics("log")[0]["loss"], math.log(2), delta=1e-6)

    def test_what_dpo_cannot_use_is_refused(self):
        job = f"--model M {DPO}"
        self.refuses_before_training("--model M --dpo beta=0.1", "--data")
        self.refuses_before_training("--model M --dpo beta=0.1 --data ids.bin", "ids.rejected.bin")
        self.refuses_before_training(f"{job} --seq 8", "both texts", "length of")
        self.refuses_before_training(f"{job} --dpo beta=0", "positive")
        for flag in ("--teacher M", "--z-loss 1", "--dropout 0.1", "--packing stream"):
            self.refuses_before_training(f"{job} {flag}", flag.split()[0], "--dpo")
        self.train(f"--model M {PAIRS} --steps 1 --save saved")
        self.refuses_before_training("--resume saved --dpo beta=0.1", "--weights-only")
        self.refuses_before_training(f"{job} --lora targets=q_proj+c_attn", '"c_attn"')

    def generated(self, flags, prompts):
        command = [TRAIN, "--threads", "1", "--precision", "fp32", *flags.split()]
        return subprocess.run(
            command, input=prompts, env=ENVIRONMENT, capture_output=True, text=True
        )

    def test_generation_gives_the_tokens_of_transformers(self):
        expected = "5 21 13 11 26 15 33 33 33 3 \n26 26 26 26 26 26 11 15 26 26 \n"
        keys = "--generate end=3+18 --generate max_new_tokens=10"
        for layout in ("", "--mesh dp=2,tp=2 --zero 3", "--mesh pp=2,cp=2"):
            said = self.generated(f"--model M {MACHINE} {layout} {keys}", "9 4\n\n5 11 2 8")
            self.assertEqual(said.stdout, expected, said.stderr)
        self.assertIn('"x"', self.generated("--model G --generate end=3", "1 x").stderr)
        self.assertIn("positions", self.generated("--model G --generate end=3", "1 " * 99).stderr)

    def test_generation_refuses_what_it_would_ignore(self):
        for flag in ("--metrics log", "--lr 3", "--data ids.bin", "--trace trace"):
            said = self.generated(f"--model M --generate end=3 {flag}", "9 4")
            self.assertIn(f"--generate excludes {flag.split()[0]}", said.stderr)
        self.assertIn("random weights", self.generated("--generate end=3", "9 4").stderr)

    def test_waiting_for_a_prompt_passes_no_deadline(self):
        flags = "--model M --backend cpu --mesh tp=2 --deadline 1 --generate max_new_tokens=1"
        pipe = subprocess.PIPE
        command = [TRAIN, "--precision", "fp32", *flags.split()]
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=ENVIRONMENT, text=True) as run:
            with self.assertRaises(subprocess.TimeoutExpired):
                run.wait(2.5)
            self.assertEqual(run.communicate("9 4\n")[0], "5 \n")

    def test_what_a_tied_head_shares_stays_as_it_was_trained(self):
        job = "--model G --data ids.bin --seq 8 --steps 1 --lora r=2"
        untied = "targets=lm_head,trainable=lm_head,tying=none"
        self.refuses_before_training(f"{job},{untied} --export adapter", "cannot untie")
        self.train(f"{job},targets=wte,tying=adapter --save saved")
        self.refuses_before_training("--resume saved --steps 2 --lora tying=weight", "tying")

    def test_a_checkpoint_and_its_adapter_answer_alike(self):
        self.train(f"--model G {DPO} --lora r=2 --lr 0.1 --steps 3 --save saved --export adapter")
        sources = ("--model G", "--model G --adapter adapter", "--resume saved")
        base, tuned, saved = (
            self.generated(f"{source} --generate max_new_tokens=9", "9 4\n1 2 3").stdout
            for source in sources
        )
        self.assertEqual(len(tuned.split()), 18)
        self.assertEqual(saved, tuned)
        self.assertNotEqual(base, tuned)


if __name__ == "__main__":
    main()
