"""train on whole examples. An optional third argument is the back end of the packed runs."""

import shutil

from example_files import examples, random_layouts, write
from train_case import FIXTURES, MACHINE, TrainCase, column, main, metrics

ONE_STEP = "--precision fp32 --epochs 1 --optimizer sgd --lr 0.1 --clip 0"


def write_apart(name, documents, length):
    """A stream in which each sample is one example, and then padding that is masked."""
    pads = [[0] * (length - len(ids)) for ids, _ in documents]
    padded = [(ids + pad, mask + pad) for (ids, mask), pad in zip(documents, pads, strict=True)]
    write(name, [*padded, ([0], [0])])


def held_out_loss(output):
    return float(output.split("validation at step")[1].split("loss")[1].split()[0])


class Packing(TrainCase):
    def setUp(self):
        super().setUp()
        self.examples = examples(24)
        write("chat", self.examples)
        write_apart("apart", self.examples, 8)

    def updates(self, flags):
        """The loss and the gradient's norm on all the data, before and after one update."""
        self.train(f"{ONE_STEP} --epochs 2 --seq 8 --metrics log {flags}")
        self.assertEqual(len(metrics("log")), 2)
        return column("log", "loss") + column("log", "grad_norm")

    def check_each_alone(self, model, layouts):
        alone = self.updates(
            f"{model} --data apart.bin --backend cpu --packing stream --micro-batch 24"
        )
        for layout in layouts:
            with self.subTest(model=model, layout=layout):
                packed = self.updates(f"{model} --data chat.bin {MACHINE} {layout}")
                for ours, theirs in zip(packed, alone, strict=True):
                    self.assertAlmostEqual(ours / theirs, 1, delta=2e-5)

    def test_under_random_layouts_each_example_trains_as_it_would_alone(self):
        layouts = random_layouts()
        self.check_each_alone("--model M", ["--micro-batch 4 --accum 4 --seq 16", *layouts])

    def test_so_does_each_under_gpt_lora_a_teacher_and_smoothing(self):
        gpt = "--model G --dropout 0 --attention-dropout 0"
        layouts = ["--mesh dp=2,pp=2 --micro-batch 6 --accum 2"]
        self.check_each_alone(f"{gpt} --label-smoothing 0.1 --z-loss 0.01", layouts)
        self.check_each_alone("--model M --lora r=2", layouts)
        self.check_each_alone("--model llama-tiny --teacher llama-tiny", ["--micro-batch 24"])

    def test_the_stream_would_give_other_numbers(self):
        job = "--model M --data chat.bin --micro-batch 24"
        stream, packed = self.updates(f"{job} --packing stream"), self.updates(job)
        self.assertGreater(abs(stream[2] / packed[2] - 1), 1e-3)

    def test_the_loss_is_linear_in_the_smoothing_and_in_the_z_loss(self):
        for model in ("M", "G"):
            job = f"--model {model} --data chat.bin --micro-batch 24"
            plain = self.updates(job)[0]
            for flag in ("--label-smoothing", "--z-loss"):
                once, twice = (self.updates(f"{job} {flag} {x}")[0] - plain for x in (0.25, 0.5))
                self.assertGreater(abs(once), 1e-4)
                self.assertAlmostEqual(twice, 2 * once, delta=1e-5)
        self.refuses("--teacher llama-tiny --z-loss 0.1", "--z-loss", "--teacher")

    def test_a_long_example_is_an_error_unless_the_user_chooses(self):
        job = "--model M --data chat.bin --micro-batch 24 --seq 6"
        fitting = [example for example in self.examples if len(example[0]) <= 6]
        for flags in (job, f"{job} --eval-split 0.25"):
            self.refuses_before_training(flags, f"{24 - len(fitting)} of 24", "length of 8")
        cut = [(ids[:6], mask[:6]) for ids, mask in self.examples]
        for choice, expected in (("skip", fitting), ("truncate", cut)):
            write("expected", expected)
            self.assertEqual(
                self.updates(f"{job} --long-examples {choice}"),
                self.updates("--model M --data expected.bin --micro-batch 24 --seq 6"),
            )
        self.refuses("--model M --data ids.bin --packing documents", "ids.bin has no .idx")

    def test_a_resume_is_exact_and_keeps_its_packing_and_its_split(self):
        job = "--model M --data chat.bin --seq 16 --steps 9 --eval-split 0.25 --eval-every 3"
        self.train(f"{job} --metrics whole")
        self.stop_after_one_step(f"{job} --metrics parts --save ck", "ck")
        self.refuses("--resume ck --packing stream", "other data")
        self.refuses("--resume ck --eval-split 0.5", "other data")
        self.train("--resume ck")
        self.assertEqual(metrics("parts"), metrics("whole"))

    def test_a_checkpoint_validates_as_its_run_did(self):
        jobs = ["chat.bin --eval-split 0.25", "ids.bin --eval-data chat.bin"]
        for folder, data in zip(("a", "b"), jobs, strict=True):
            said = self.train(f"--model M --seq 8 --steps 1 --save {folder} --data {data}")
            again = self.train(f"--resume {folder} --steps 0")
            self.assertEqual(held_out_loss(again), held_out_loss(said))
        said = self.train("--resume b --steps 2 --data chat.bin --reset-data")
        self.assertIn("training on 24 examples", said)

    def test_a_checkpoint_of_format_1_goes_on_with_its_stream(self):
        shutil.copytree(FIXTURES / "train_format_1" / "run", "ck")
        job = "--model M --data chat.bin --seq 8 --lora r=2,alpha=16 --resume ck --steps 3"
        self.assertNotIn("examples in", self.train(f"{job} --reset-data"))
        self.assertIn("24 examples in", self.train(f"{job} --weights-only"))

    def test_the_split_gives_each_example_to_one_side(self):
        """At a rate of 0, the sides' losses make up the whole. Examples have one label each."""
        job = f"--model M --seq 8 {ONE_STEP} --lr 0 --micro-batch 64 --metrics log"
        write("chat", [(ids, [0] * (len(ids) - 1) + [1]) for ids, _ in self.examples])
        for data in ("chat.bin", "ids.bin"):
            self.train(f"{job} --data {data}")
            whole = metrics("log")[0]
            said = self.train(f"{job} --data {data} --eval-split 0.25")
            self.assertEqual("validation on 6 examples" in said, data == "chat.bin")
            trained = metrics("log")[0]
            held_out = held_out_loss(said)
            self.assertGreater(abs(held_out - whole["loss"]), 1e-3)
            self.assertAlmostEqual((3 * trained["loss"] + held_out) / 4, whole["loss"], delta=1e-4)
        self.refuses(f"{job} --eval-split 1", "below 1")
        self.refuses(f"{job} --eval-split 0.1 --eval-data ids.bin", "no --eval-data")

    def test_the_split_keeps_a_conversation_together(self):
        write("chat", self.examples, per_conversation=8)
        said = self.train("--model M --seq 8 --steps 1 --data chat.bin --eval-split 0.1")
        self.assertIn("validation on 8 examples", said)
        self.assertRegex(said, r"validation at step 1 +loss \S+ +accuracy ")


if __name__ == "__main__":
    main()
