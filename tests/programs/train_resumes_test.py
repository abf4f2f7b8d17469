"""train_resumes_test.py TRAIN FIXTURES: a checkpoint knows its run."""

import json
import os
import shutil
from pathlib import Path

from train_case import (
    FIXTURES,
    GPT,
    LLAMA,
    TrainCase,
    checkpoints,
    column,
    contents,
    edit_json,
    main,
    metrics,
    steps_in,
)


class Resumes(TrainCase):
    def test_an_adapter_keeps_its_alpha(self):
        self.train(f"{LLAMA} --lora r=4,alpha=32 --lr 0.01 --steps 3 --save ck --export first")
        self.train("--model M --lora r=4 --resume ck --steps 0 --export second")
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            first, second = (Path(folder, name).read_bytes() for folder in ("first", "second"))
            self.assertEqual(first, second)
        self.assertEqual(
            json.loads(Path("second/adapter_config.json").read_text())["lora_alpha"], 32
        )
        for how in ("", "--weights-only"):
            self.refuses(f"{LLAMA} --resume ck {how} --lora r=4,alpha=8", "alpha is 32, not 8")
        self.refuses("--resume ck --lora rslora", "rslora is false, not true")

    def test_the_rate_changes_only_when_it_is_named(self):
        self.train(f"{LLAMA} --lr 1e-5 --steps 2 --save ck")
        output = self.train("--resume ck --steps 3 --metrics same")
        self.assertEqual(column("same", "lr"), [1e-5])
        self.assertEqual(
            [x for x in output.splitlines() if "changes" in x and "outputs" not in x],
            ["steps changes from 2 to 3"],
        )
        for how in ("--lr 3e-4", "-o optimizer.params.lr=3e-4"):
            output = self.train(f"--resume ck --steps 3 {how} --metrics named")
            self.assertEqual(column("named", "lr"), [3e-4])
            self.assertIn("optimizer.params.lr changes from 1e-05 to 3e-04", output)

    def test_trained_weights_get_a_gentle_rate(self):
        Path("auto.json").write_text('{"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}')
        Path("none.json").write_text('{"optimizer": {"type": "AdamW"}}')
        for flags, rate in (
            ("", 2e-5),
            ("--config auto.json", 2e-5),
            ("--config none.json", 2e-5),
            ("--lora r=2", 2e-4),
            ("--from-scratch", 1e-3),
            ("--model llama-tiny", 1e-3),
        ):
            self.train(f"{LLAMA} {flags} --steps 1 --metrics log")
            self.assertEqual(column("log", "lr"), [rate], flags)

    def test_an_export_needs_neither_data_nor_the_ranks_nor_the_model(self):
        flags = "--mesh dp=2,pp=2 --zero 3 --eval-data other.bin"
        self.train(f"{LLAMA} {flags} --steps 2 --save ck --export first")
        for name in ("ids.bin", "other.bin"):
            os.remove(name)
        shutil.rmtree("M")
        before = contents("ck")
        self.train("--resume ck --steps 0 --export second")
        self.assertEqual(
            contents("first")["model.safetensors"], contents("second")["model.safetensors"]
        )
        self.assertEqual(contents("ck"), before)

    def test_an_export_needs_the_tokenizer_of_the_model_that_was_trained(self):
        Path("M/tokenizer.json").write_text("{}")
        self.train(f"{LLAMA} --steps 2 --lr 0.01 --save ck --export tuned")
        os.rename("M", "moved")
        self.refuses("--resume ck --steps 0 --export out", "is gone", "--model")
        shutil.copytree("tuned", "M")
        self.refuses("--resume ck --steps 0 --export out", "does not hold the model", "--model")
        self.train("--resume ck --steps 0 --export out --model moved")
        self.assertIn("tokenizer.json", contents("out"))

    def test_a_setting_that_defines_the_model_cannot_change(self):
        self.train(f"{GPT} --steps 1 --save gpt")
        heads = json.loads(Path("G/config.json").read_text())["n_head"]
        edit_json("G/config.json", n_head=1)
        self.refuses("--resume gpt --steps 2 --model G", f"heads is {heads}, not 1")
        self.train("--resume gpt --steps 2")

        self.train("--model gpt-tiny --seq 8 --experts 4,gate=switch --steps 1 --save mixture")
        self.refuses(
            "--resume mixture --steps 2 --experts gate=gshard", "gate is switch, not gshard"
        )
        self.assertIn("balance", self.train("--resume mixture --steps 2 --experts balance=0.5"))

        self.train(f"{LLAMA} --steps 1 --save llama")
        edit_json("M/config.json", rms_norm_eps=0.5)
        self.refuses("--resume llama --steps 2 --model M", "norm_epsilon", "not 0.5")

    def test_experts_keep_the_keys_that_the_flag_leaves_out(self):
        os.remove("G/model.safetensors")
        edit_json("G/config.json", num_experts=2, moe_gate="switch", moe_capacity=3)
        self.train(f"{GPT} --experts 8 --steps 0 --export out")
        config = json.loads(Path("out/config.json").read_text())
        found = [config[key] for key in ("num_experts", "moe_gate", "moe_capacity")]
        self.assertEqual(found, [8, "switch", 3])

    def test_other_data_needs_a_place_to_start(self):
        self.train(f"{LLAMA} --no-shuffle --lr 0 --steps 3 --save ck")
        for change in ("--data other.bin", "--seq 4"):
            self.refuses(
                f"--resume ck --steps 4 {change}", "3 samples of other data", "--reset-data"
            )
        self.train("--model M --seq 8 --no-shuffle --lr 0 --steps 8 --data other.bin --metrics all")
        for flag, sample in (("--reset-data", 0), ("--start-sample 7", 7)):
            self.train(f"--resume ck --steps 4 --data other.bin {flag} --metrics one")
            self.assertEqual(column("one", "loss"), [column("all", "loss")[sample]])

    def test_another_mesh_keeps_the_global_batch(self):
        self.train(f"{LLAMA} --mesh dp=2 --micro-batch 2 --precision fp32 --steps 1 --save ck")
        for flags, samples in (
            ("--mesh dp=1", 4),
            ("--mesh dp=4", 4),
            ("--mesh tp=2 --micro-batch 1", 4),
            ("--accum 3", 12),
            ("--micro-batch 3", 6),
            ("-o train_batch_size=2", 2),
        ):
            self.train(f"--resume ck --steps 2 {flags} --metrics log")
            self.assertEqual(column("log", "tokens"), [8 * samples], flags)
        self.refuses("--resume ck --steps 2 --mesh dp=3", "global batch of 4", "--accum")

    def test_a_config_file_is_not_needed_again_and_may_change_what_it_names(self):
        scheduler = {
            "type": "WarmupDecayLR",
            "params": {"warmup_num_steps": 2, "warmup_max_lr": "auto"},
        }
        config = {
            "scheduler": scheduler,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": 3},
        }
        Path("ds.json").write_text(json.dumps(config))
        job = f"{LLAMA} --config ds.json --lr 0.01 --steps 6"
        self.train(f"{job} --metrics unbroken")
        self.stop_after_one_step(f"{job} --save ck", "ck")
        Path("ds.json").write_text(
            '{"fp16": {"enabled": true}, "optimizer": {"params": {"lr": "auto"}}}'
        )
        printed = json.loads(self.train("--resume ck --config ds.json --zero 1 --print-config"))
        self.assertEqual((printed["fp16"]["enabled"], printed["bf16"]["enabled"]), (True, False))
        self.assertEqual(printed["scheduler"]["params"]["warmup_max_lr"], 0.01)
        self.train("--resume ck --metrics resumed")
        self.assertEqual(metrics("resumed"), metrics("unbroken")[1:])

    def test_a_stopped_run_goes_on_with_its_outputs_from_any_folder(self):
        odd = os.fsdecode(b"caf\xe9 \xc3\xa9.bin")
        os.rename("ids.bin", odd)
        flags = "--steps 5 --save ck --save-every 2 --keep 1 --metrics log --export out"
        self.stop_after_one_step(f"--model M --data '{odd}' --seq 8 {flags}", "ck")
        os.chdir("G")
        self.train("--resume ../ck")
        os.chdir("..")
        self.assertEqual((steps_in("ck"), column("log", "step")), ([5], [1, 2, 3, 4, 5]))
        shutil.rmtree("out")
        self.train("--resume ck")
        self.assertIn("model.safetensors", contents("out"))

    def test_an_extension_saves_beside_its_checkpoint_and_a_side_run_below_it(self):
        self.train(f"{LLAMA} --steps 2 --save ck --export out --metrics log")
        exported = contents("out")
        for number in (1, 2):
            self.assertIn(f"branch-{number}", self.train("--resume ck --steps 3 --metrics side"))
            self.assertEqual((steps_in("ck"), steps_in(f"ck/branch-{number}")), ([2], [3]))
        self.train("--resume ck --steps 4 --metrics log")
        self.assertEqual((steps_in("ck"), contents("out")), ([2, 4], exported))
        for steps in (5, 6):
            self.train(f"--resume ck --steps {steps} --export out")
        self.assertEqual(steps_in("ck"), [2, 4, 5, 6])

    def test_an_unfinished_run_exports_from_wherever_it_goes_on(self):
        job = f"{LLAMA} --steps 4 --save ck --save-every 1 --keep 1 --export out --overwrite"
        for move, flags, folder in ((None, "ck --save new", "new"), (os.rename, "moved", "moved")):
            shutil.copytree("G", "out")
            self.stop_after_one_step(job, "ck")
            if move:
                move("ck", "moved")
            self.train(f"--resume {flags}")
            self.assertEqual(steps_in(folder), [4])
            self.assertEqual(json.loads(contents("out")["config.json"])["model_type"], "llama")
            for used in ("ck", "out"):
                shutil.rmtree(used, ignore_errors=True)

    def test_a_restart_names_all_that_has_changed_and_refuses_another_base(self):
        job = f"{LLAMA} --lr 0.01 --save ck --auto-resume"
        self.train(f"{job} --steps 2 --export tuned")
        edit_json("M/config.json", attention_dropout=0.5)
        output = self.train(f"{job} --steps 3 --warmup 9")
        self.assertIn("model.attention_dropout changes from 0.0 to 0.5", output)
        self.assertIn("scheduler.params.warmup_num_steps changes from none to 9", output)
        self.refuses(f"{job} --steps 4 --model tuned", "does not hold the model")

    def test_another_teacher_is_used_or_refused(self):
        self.train(f"{LLAMA} --lr 0.1 --steps 2 --save plain --export other")
        self.refuses("--resume plain --weights-only --teacher M", "has no teacher", "--export")
        self.train(f"{LLAMA} --teacher M --lr 0 --steps 1 --save ck")
        self.refuses("--resume ck --steps 2 --teacher other", "does not hold", "--weights-only")
        job = f"{LLAMA} --teacher other --lr 0 --steps 1"
        self.train(f"{job} --metrics fresh")
        self.train(f"{job} --resume ck --weights-only --metrics swapped --save second")
        self.assertEqual(metrics("swapped"), metrics("fresh"))
        os.rename("other", "moved")
        self.train("--resume second --steps 2 --teacher moved")

    def test_another_seed_reaches_dropout(self):
        job = f"{LLAMA} --dropout 0.3 --no-shuffle --lr 0"
        self.train(f"{job} --steps 2 --seed 7 --metrics fresh")
        self.train(f"{job} --steps 1 --save ck")
        self.train("--resume ck --steps 2 --seed 7 --metrics resumed")
        self.assertEqual(metrics("resumed"), metrics("fresh")[1:])

    def test_an_extension_past_a_fixed_schedule_must_name_its_end(self):
        length = "-o scheduler.params.total_num_steps"
        self.train(f"{LLAMA} --lr 0.4 --decay linear {length}=2 --steps 2 --save ck")
        self.refuses("--resume ck --steps 4", "schedule ends at step 2", f"{length}=4")
        self.train(f"--resume ck --steps 4 {length}=4 --metrics log")
        self.assertEqual(column("log", "lr"), [0.2, 0.1])

    def test_moved_data_and_an_idle_from_scratch_are_named(self):
        self.train(f"{LLAMA} --steps 1 --save ck")
        self.refuses("--resume ck --steps 2 --from-scratch", "--from-scratch cannot")
        os.rename("ids.bin", "moved.bin")
        self.refuses("--resume ck --steps 2", "ids.bin is gone", "--data")

    def test_a_checkpoint_beyond_the_end_is_an_error(self):
        job = f"{LLAMA} --micro-batch 16 --save ck --auto-resume"
        for _ in range(2):
            self.train(f"{job} --epochs 2 --last-batch fill")
        self.refuses(f"{job} --epochs 1", "already past epoch")

    def test_a_run_that_never_learned_fails_however_often_it_is_resumed(self):
        Path("ids.mask").write_bytes(bytes(321))
        job = "--model gpt-tiny --experts 2 --data ids.bin --seq 8 --steps 2 --save ck --export out"
        self.stop_after_one_step(job, "ck")
        self.refuses("--resume ck", "nothing counted")
        for flags in ("--steps 1", "--steps 0 --export out"):
            self.refuses(f"--resume ck {flags}", "no update in which anything counted")
        self.assertFalse(os.path.exists("out"))

    def test_format_1_needs_its_alpha_named_and_then_goes_on_as_it_would_have(self):
        released = FIXTURES / "train_format_1"
        shutil.copytree(released / "run", "ck")
        job = f"{LLAMA} --precision fp32 --lr 0.01 --steps 4 --resume ck"
        self.refuses(f"{job} --lora r=2", "format 1", "--lora alpha")
        self.train(f"{job} --lora r=2,alpha=16 --metrics log --export adapter --save ck --keep 1")
        for ours, theirs in zip(
            metrics("log"), metrics(released / "metrics.jsonl")[2:], strict=True
        ):
            for key in ("loss", "grad_norm"):
                self.assertAlmostEqual(ours[key] / theirs[key], 1, delta=1e-5)
        self.train(f"--resume {checkpoints('ck')[-1]} --steps 0 --export again")
        self.assertEqual(
            json.loads(Path("again/adapter_config.json").read_text())["lora_alpha"], 16
        )

    def test_format_2_continues_with_no_flag_but_its_data(self):
        stored = FIXTURES / "train_format_2"
        self.train(f"--resume {stored}/run --data ids.bin --save ck --metrics log")
        for ours, theirs in zip(metrics("log"), metrics(stored / "metrics.jsonl")[1:], strict=True):
            for key in ("loss", "grad_norm", "lr", "tokens"):
                self.assertAlmostEqual(ours[key] / theirs[key], 1, delta=1e-5)


if __name__ == "__main__":
    main()
