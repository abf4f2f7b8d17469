"""train_folders_test.py TRAIN FIXTURES: a run deletes, cuts and replaces only what is its own."""

import json
import math
import os
import shutil
import subprocess
from pathlib import Path

from train_case import (
    ENVIRONMENT,
    FIXTURES,
    GPT,
    LLAMA,
    TRAIN,
    TrainCase,
    checkpoints,
    column,
    contents,
    edit_json,
    main,
    steps_in,
    visible,
)

ENDLESS = f"{LLAMA} --steps 100000000"


class Checkpoints(TrainCase):
    def test_another_runs_folder_is_refused(self):
        for folder in ("a", "g"):
            self.train(f"{LLAMA} --steps 2 --save {folder}")
        before = contents("g")
        for flags in (
            "--resume a --steps 3 --save g --keep 1",
            "--resume a --steps 3 --save a --copy-to g",
            f"{LLAMA} --save g",
            f"{LLAMA} --resume g --weights-only --save g",
        ):
            self.refuses_before_training(flags, "g has the checkpoints of another run")
        self.assertEqual(contents("g"), before)

    def test_a_live_job_holds_its_folder_and_a_killed_one_does_not(self):
        job = f"{ENDLESS} --save ck --save-every 1 --save-foreground --keep 2 --auto-resume"
        first = self.start(job, "log")
        self.refuses(f"{LLAMA} --save ck --metrics log", "another job", f"process {first.pid}")
        while not checkpoints("ck"):
            self.assertIsNone(first.poll())
        first.kill()
        first.wait()
        self.assertFalse(os.path.exists("log.1"))
        self.stop_after_one_step(job, "ck")

    def test_a_checkpoint_from_before_a_divergence_stays_and_is_named(self):
        for keep in (1, 2):
            flags = f"--precision fp16 --lr 30 --warmup 400 --keep {keep} --save-every 2"
            error = self.refuses(f"{LLAMA} {flags} --steps 900 --save ck{keep}", "bf16").stderr
            good = error.split("The last good checkpoint is ")[1].strip()
            self.assertGreater(steps_in(f"ck{keep}")[-1], int(good.split("-")[-1]) + 2)
            self.refuses(f"--resume ck{keep} --steps 0 --export out", "not finite", good)
            self.train(f"--resume {good} --precision bf16 --lr 0 --metrics log --steps 40")
            self.assertTrue(math.isfinite(column("log", "loss")[0]))

    def test_a_last_update_that_ruins_the_weights_is_an_error(self):
        job = f"{LLAMA} --precision fp16 -o fp16.loss_scale=1 --lr 1e6 --warmup 1 --steps 2"
        self.refuses(
            f"{job} --save ck --save-every 1 --keep 1 --export out", "not finite", "step-1"
        )
        self.refuses("--resume ck", "not finite", "step-1")
        self.assertEqual(steps_in("ck"), [1, 2])
        self.assertFalse(os.path.exists("out"))

    def test_nothing_later_than_the_resumed_step_is_deleted_or_cut(self):
        self.train(f"{LLAMA} --steps 6 --save ck --save-every 2 --metrics log")
        whole = Path("log").read_text()
        self.train(f"--resume {checkpoints('ck')[0]} --steps 3 --save ck --keep 1 --metrics log")
        self.assertEqual(steps_in("ck"), [4, 6, 3])
        self.assertEqual((Path("log.1").read_text(), column("log", "step")), (whole, [1, 2, 3]))
        self.train("--resume ck --steps 8")
        self.assertEqual((steps_in("ck"), column("log", "step")), ([4, 6, 8], [*range(1, 9)]))

    def test_another_runs_log_is_neither_cut_nor_continued(self):
        self.train(f"{LLAMA} --steps 2 --save ck --metrics log --trace trace")
        first = contents(".")
        self.train(f"{LLAMA} --steps 1 --seed 1 --metrics log --trace trace")
        self.train("--resume ck --steps 3 --metrics log")
        now = contents(".")
        self.assertEqual((now["log.1"], now["trace.1"]), (first["log"], first["trace"]))
        self.assertEqual((column("log.2", "step"), column("log", "step")), ([1], [3]))

    def test_frozen_weights_are_stored_once_and_each_checkpoint_stands_alone(self):
        job = f"{LLAMA} --lora r=2 --lr 0.01 --save ck --save-every 1 --copy-to copies"
        self.train(f"{job} --steps 2 --mesh dp=2,tp=2 --zero 3")
        self.train("--resume ck --steps 4 --mesh pp=2 --save ck --export first")
        for folder in ("ck", "copies"):
            frozen = {path.stat().st_ino for path in Path(folder).glob("*/frozen-*")}
            self.assertEqual((len(checkpoints(folder)), len(frozen)), (4, 4))
            for path in checkpoints(folder)[:-1]:
                shutil.rmtree(path)
            self.train(f"--resume {folder} --steps 0 --export of_{folder}")
            name = "adapter_model.safetensors"
            self.assertEqual(contents(f"of_{folder}")[name], contents("first")[name])

    def test_a_damaged_frozen_file_is_not_passed_on(self):
        self.train(f"{LLAMA} --lora r=2 --steps 2 --save ck --copy-to copies")
        shutil.copytree("ck", "backup")
        for folder in ("ck", "copies"):
            frozen = checkpoints(folder)[0] / "frozen-0.safetensors"
            frozen.write_bytes(frozen.read_bytes()[:-4] + b"oops")
        self.refuses("--resume ck --steps 3", "damaged")
        self.train("--resume backup --steps 3 --save ck --copy-to copies")
        for folder in ("ck", "copies"):
            self.train(f"--resume {folder} --steps 0")


class Exports(TrainCase):
    def test_an_export_that_no_checkpoint_holds_is_not_replaced_by_another_branch(self):
        self.train(f"{LLAMA} --steps 2 --save ck")
        shutil.copytree(checkpoints("ck")[0], "alone")
        self.train("--resume alone --steps 4 --lr 0.1 --export out")
        self.train("--resume ck --steps 6")
        self.refuses("--resume ck --steps 0 --export out", "--overwrite")

    def test_another_model_is_replaced_only_on_request_and_then_wholly(self):
        shutil.copytree("G", "out")
        for name in ("tokenizer.json", "spiece.model", "pytorch_model.bin", "notes.txt"):
            Path("out", name).write_text("theirs")
        before = contents("out")
        self.refuses_before_training(f"{LLAMA} --export out", "out holds", "--overwrite")
        self.assertEqual(contents("out"), before)
        self.train(f"{LLAMA} --steps 1 --export out --overwrite")
        self.assertEqual(visible("out"), ["config.json", "model.safetensors", "notes.txt"])
        self.refuses_before_training(f"{LLAMA} --export out", "another run", "--overwrite")

    def test_a_run_replaces_its_own_earlier_export_and_no_later_one(self):
        self.train(f"{LLAMA} --steps 2 --save out/ck --metrics out/log --export out")
        self.train("--resume out/ck --steps 4 --save out/ck --export out")
        self.train("--resume out/ck --steps 0 --export out")
        earlier = checkpoints("out/ck")[0]
        self.refuses(f"--resume {earlier} --steps 0 --export out", "later step", "--overwrite")
        shutil.copy("M/model.safetensors", "out")
        self.refuses("--resume out/ck --steps 0 --export out", "model.safetensors", "--overwrite")

    def test_a_folder_that_is_taken_during_the_run_costs_neither_model(self):
        os.mkfifo("pipe")
        command = [TRAIN, *f"{LLAMA} --steps 2000 --export out --metrics pipe".split()]
        process = subprocess.Popen(
            command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        # The log is longer than a pipe holds, so the run cannot end until it has been read.
        with open("pipe") as log:
            shutil.copytree("G", "out")
            log.read()
        self.assertIn("out/rescued.1", process.communicate()[1])
        self.assertEqual(process.returncode, 1)
        self.assertEqual(contents("out")["model.safetensors"], contents("G")["model.safetensors"])
        self.train("--model out/rescued.1 --steps 0")

    def test_a_folder_holds_one_kind_of_export(self):
        job = f"{GPT} --lora r=2 --lr 0.01 --steps 2"
        self.train(f"{job} --save ck --export out")
        self.refuses_before_training(f"{job} --export out --export-merged", "--overwrite")
        self.train("--resume ck --steps 0 --export out --export-merged")
        self.assertEqual(visible("out"), ["config.json", "model.safetensors"])
        self.train("--resume ck --steps 0 --export out")
        self.assertEqual(visible("out"), ["adapter_config.json", "adapter_model.safetensors"])

    def test_an_adapter_names_only_the_base_that_it_was_trained_on(self):
        self.train(f"{GPT} --lr 0.01 --steps 2 --save full --export tuned")
        self.train(f"{GPT} --lora r=2,pissa --steps 1 --save low")
        shutil.copytree(FIXTURES / "gpt/pangu", "P")
        table = f"transformer.wte.weight={FIXTURES}/gpt/table.npy"
        for flags in (
            f"{GPT} --resume full --weights-only --lora r=2",
            f"{GPT} --model P --tensor {table} --lora r=2",
            f"{GPT} --from-scratch --lora r=2",
            "--resume low --steps 2 --model tuned",
        ):
            self.refuses_before_training(f"{flags} --export adapter", "--export-merged")
        # The same values fit, however they came into the run.
        flags = "--model tuned --resume full --weights-only --lora r=2,pissa --precision bf16"
        self.train(f"{GPT} {flags} --steps 1 --export adapter")

    def test_the_tokenizer_comes_along_whatever_its_files_are_called(self):
        carried = ["additional_chat_templates/tools.jinja", "spiece.model", "tokenizer_config.json",
                   "tokenization_own.py", "words.dict"]  # fmt: skip
        os.mkdir("M/additional_chat_templates")
        for name in [
            *carried,
            "README.md",
            "optimizer.pt",
            "pytorch_model.bin",
            ".secret",
            "hf_token",
            "train.txt",
        ]:
            Path("M", name).write_text(name)
        self.train("--model M --steps 0 --export out")
        exported = contents("out")
        own = {"config.json", "model.safetensors", ".zeropar-export.json"}
        self.assertEqual(
            {name: exported[name] for name in exported.keys() - own},
            {name: name.encode() for name in carried},
        )

    def test_a_llama_that_transformers_lacks_has_a_type_of_its_own(self):
        shutil.copytree(FIXTURES / "llama_extended", "released")
        edit_json("released/config.json", model_type="llama")
        self.train("--model released --steps 0 --export out --export-dtype fp32")
        config = json.loads(Path("out/config.json").read_text())
        self.assertEqual(
            (config["model_type"], config.get("architectures")), ("zeropar_llama", None)
        )
        self.assertEqual(
            self.validation_loss("--model out"), self.validation_loss("--model released")
        )


if __name__ == "__main__":
    main()
