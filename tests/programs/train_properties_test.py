"""train_properties_test.py TRAIN FIXTURES: seeded draws of runs. ZEROPAR_DRAWS multiplies them."""

import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

from train_case import LLAMA, TrainCase, checkpoints, contents, main, metrics

DRAWS = int(os.environ.get("ZEROPAR_DRAWS", "1"))

SCHEDULERS = [
    "",
    "--warmup 3",
    "--warmup 2 --decay cosine --end-lr 1e-4",
    "--decay linear",
    "--warmup 1 --decay wsd --decay-steps 2",
    "--config ds.json",
]
CHOICES = [
    [
        "--model M",
        "--model M --from-scratch",
        "--model M --lora r=2,alpha=7,dropout=0.1,rslora,targets=q_proj+up_proj",
        "--model G --lora r=2,pissa,plus=3 --export-merged",
        "--model G --lora r=3,bias=all,mixer",
        "--model bare --experts 4,gate=switch,capacity=0.7",
        "--model bare --teacher G --distill kl=2,hidden=0.5,temperature=3",
    ],
    [
        "--steps 5 --data ids.bin",
        "--epochs 1 --data short.bin",
        "--epochs 2 --data short.bin --last-batch fill",
    ],
    ["", "--seed 11", "--no-shuffle", "--eod 3", "--seq 4"],
    ["", "--dropout 0.2 --attention-dropout 0.1"],
    [
        "",
        "--optimizer sgd --momentum 0.8",
        "--optimizer lamb",
        "--optimizer muon",
        "--state-dtype bf16",
        "-o optimizer.params.betas=[0.8,0.9]",
    ],
    ["", "--weight-decay 0.3", "--weight-decay 0.3 --weight-decay-all", "--clip 0.01"],
    SCHEDULERS,
    [
        "",
        "--precision bf16",
        "--precision fp32",
        "--amp O1",
        "--precision fp16 -o fp16.initial_scale_power=6",
    ],
    [
        "",
        "--zero 1",
        "--zero 2",
        "--zero 3",
        "--zero 3 --offload optimizer,param,gradient --offload-path disk",
    ],
    ["", "--micro-batch 2", "--accum 2"],
    [
        "",
        "--mesh dp=2",
        "--mesh tp=2 --sequence-parallel",
        "--mesh dp=2,pp=2 --schedule gpipe",
        "--mesh cp=2 --recompute full",
    ],
    ["", "--eval-data other.bin --eval-every 2 --eval-batches 2"],
    ["", "--save-every 2 --keep 1", "--export-dtype fp16"],
]


class Properties(TrainCase):
    def test_a_run_that_is_stopped_and_resumed_with_no_flag_has_the_unbroken_bits(self):
        os.mkdir("bare")
        shutil.copy("G/config.json", "bare")
        Path("short.bin").write_bytes(Path("ids.bin").read_bytes()[: 2 * 105])
        scheduler = {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 2}}
        Path("ds.json").write_text(json.dumps({"scheduler": scheduler, "gradient_clipping": 0.3}))
        drawn = set()
        for seed in range(40 * DRAWS):
            generator = random.Random(seed)
            picks = [generator.choice(options) for options in CHOICES]
            drawn.update(enumerate(picks))
            job = f"--seq 8 --lr {generator.uniform(1e-3, 1e-2)} {' '.join(picks)}"
            with self.subTest(seed=seed, job=job):
                a, b = f"{seed}a", f"{seed}b"
                self.train(f"{job} --save {a} --metrics {a}.log --export {a}.out")
                self.stop_after_one_step(f"{job} --save {b} --metrics {b}.log --export {b}.out", b)
                for _ in range(generator.randrange(3)):
                    self.stop_after_one_step(f"--resume {b}", b)
                self.assertNotIn("changes", self.train(f"--resume {b}"))
                self.assertEqual(metrics(f"{b}.log"), metrics(f"{a}.log"))
                for first, second in (
                    (checkpoints(a)[-1], checkpoints(b)[-1]),
                    (f"{a}.out", f"{b}.out"),
                ):
                    self.assertEqual(tensors_in(second), tensors_in(first))
        self.assertEqual(len(drawn), sum(map(len, CHOICES)))

    def test_no_run_loses_what_another_wrote(self):
        outcomes = Counter()
        for seed in range(6 * DRAWS):
            generator, root = random.Random(seed), Path(f"world{seed}")
            root.mkdir()
            owners, history = {}, []  # The first has the run that wrote each file, by its contents.
            for number in range(25):
                command, run = draw_command(generator, root, owners, number)
                history.append(command)
                before = contents(root)
                result = self.attempt(command)
                after = contents(root)
                message = "\n".join([f"seed {seed}", *history, result.stderr])
                self.assertIn(result.returncode, (0, 1), message)
                outcomes[kind_of(result)] += 1
                if result.returncode == 1:
                    self.assertEqual(after, before, message)
                for name, data in before.items():
                    if owners[name, data] == run or after.get(name) == data:
                        continue
                    # Only a log may move, and then it moves whole.
                    moved = [new for new in after.keys() - before.keys() if after[new] == data]
                    self.assertTrue(name.startswith("log") and moved, f"{name}: {message}")
                    owners[moved[0], data] = owners[name, data]
                    outcomes["moved a log"] += 1
                outcomes["deleted its own"] += bool(before.keys() - after.keys())
                for name, data in after.items():
                    if before.get(name) != data and not (
                        name[-1].isdigit() and (name, data) in owners
                    ):
                        owners[name, data] = run
        for kind in ("done", "checkpoints", "--overwrite", "moved a log", "deleted its own"):
            self.assertGreater(outcomes[kind], 3, outcomes)


def tensors_in(folder):
    files = {name: data for name, data in contents(folder).items() if name.endswith(".safetensors")}
    assert files
    return files


def kind_of(result):
    causes = (cause for cause in ("checkpoints", "--overwrite") if cause in result.stderr)
    return "done" if result.returncode == 0 else next(causes, result.stderr)


def draw_command(generator, root, owners, number):
    """A new run, a resume or an export over a few shared places, and the run that it belongs to."""
    saved = sorted(root.glob("ck*/*-step-*"))
    export = f"--export {root}/out{generator.randrange(3)}"
    command, run, step = f"{LLAMA} --seed {number} --lr 0.01", number, 0
    if saved and generator.random() < 0.65:
        source = generator.choice(saved)
        manifest = source / "manifest.json"
        if generator.random() < 0.15:
            command += f" --resume {source} --weights-only"
        else:
            command, step = f"--resume {source}", int(source.name.split("-")[-1])
            run = owners[str(manifest.relative_to(root)), manifest.read_bytes()]
        if generator.random() < 0.25:
            return f"{command} --steps 0 {export}", run
    elif generator.random() < 0.4:
        command += " --lora r=2"
    command += f" --steps {step + generator.randint(1, 4)}"
    if generator.random() < 0.8:
        folder = f"{root}/ck{generator.randrange(5)}"
        if step > 0 and generator.random() < 0.6:
            folder = source.parent
        command += f" --save {folder} --save-every 1 --keep {generator.randrange(3)}"
    for output in (export, f"--metrics {root}/log{generator.choice('ab')}"):
        if generator.random() < 0.5:
            command += f" {output}"
    return command, run


if __name__ == "__main__":
    main()
