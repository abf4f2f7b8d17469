"""Compare --dpo of the `train` program named as the argument with TRL's DPOTrainer.

Both take two steps of SGD on all pairs, since the rewards of the first are 0. They are compared on
the second step's loss, rewards and gradients.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig, PeftModel, get_peft_model
from round_trip import load, pretrained, require
from token_files import make
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma2Config, logging
from trl import DPOConfig, DPOTrainer

BETA = 0.3
PAIRS = [
    ("What is the capital of France?", "Paris.", "I would guess that it is Lyon."),
    ("Name three primes.", "Two, three and five.", "One."),
    ("Translate: cat", "Katze", "Hund"),
    ("Count to four.", "1, 2, 3, 4", "No, thank you, I would rather not."),
    ("Say hello.", "Hello there!", "Bye."),
]
RECORDS = [
    {
        "prompt": [{"role": "user", "content": prompt}],
        "chosen": [{"role": "assistant", "content": chosen}],
        "rejected": [{"role": "assistant", "content": rejected}],
    }
    for prompt, chosen, rejected in PAIRS
]
REWARDS = [f"rewards/{name}" for name in ("chosen", "rejected", "margins", "accuracies")]


def train(scratch, flags):
    """The last step's metrics. An epoch is one step."""
    fixed = f"--backend cpu --precision fp32 --dpo beta={BETA} --optimizer sgd --clip 0 --seq 192"
    command = f"{fixed} --data out.bin --metrics log --export exported --overwrite {flags}"
    program = Path(sys.argv[1]).resolve()
    subprocess.run([program, *command.split()], check=True, cwd=scratch, stdout=subprocess.DEVNULL)
    return json.loads((scratch / "log").read_text().splitlines()[-1])


def trl_steps(model, tokenizer, rate, scratch):
    """The second step's loss and rewards, and its update of each trained parameter."""
    settings = {"beta": BETA, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    config = DPOConfig(str(scratch / "trl"), report_to="none", **settings)
    trainer = DPOTrainer(
        model,
        None if isinstance(model, PeftModel) else load(scratch / "base"),
        args=config,
        train_dataset=Dataset.from_list(RECORDS),
        processing_class=tokenizer,
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    trained = {key: p for key, p in trainer.model.train().named_parameters() if p.requires_grad}
    for _ in range(2):
        trainer.model.zero_grad()
        loss = trainer.compute_loss(trainer.model, batch)
        loss.backward()
        with torch.no_grad():
            for parameter in trained.values():
                parameter.sub_(rate * parameter.grad)
    figures = {key: trainer._metrics["train"][key][-1] for key in REWARDS}
    return {"loss": loss.item(), **figures}, {key: p.grad for key, p in trained.items()}


def check(name, scratch, tokenizer, rate, layout, has_adapter):
    def model_of(folder):
        if not has_adapter:
            return load(scratch / folder)
        return PeftModel.from_pretrained(
            load(scratch / "base"), scratch / folder, is_trainable=True
        )

    start = "start" if has_adapter else "base"
    expected, gradients = trl_steps(model_of(start), tokenizer, rate, scratch)
    flags = f"--model base {'--adapter start' * has_adapter} --lr {rate} {layout}"
    train(scratch, f"{flags} --epochs 1")
    first = {key: p.detach().clone() for key, p in model_of("exported").named_parameters()}
    # A large second step keeps the gradient from drowning in the rounding of the weights.
    train(scratch, f"{flags} --epochs 1 --save saved")
    step = train(scratch, "--resume saved --epochs 2 --lr 1024")
    second = dict(model_of("exported").named_parameters())

    ours = {"loss": step["loss"], **step["statistics"]}
    require(abs(expected["rewards/margins"]) > 0.02, f"{name} trained too little")
    for key, value in expected.items():
        require(abs(ours[key] - value) <= 1e-4, f"{name}: {key} is {ours[key]}, and not {value}")
    apart = {k: ((first[k] - second[k]) / 1024 - g).norm() for k, g in gradients.items()}
    whole = torch.stack([g.norm() for g in gradients.values()]).norm()
    worst = max(apart[k] / (g.norm() + 1e-2 * whole) for k, g in gradients.items())
    error = torch.stack(list(apart.values())).norm() / whole
    print(
        f"{name}: loss {ours['loss']:.6f}, TRL {expected['loss']:.6f}; gradients {error:.1e} apart"
    )
    require(worst <= 1e-4, f"{name}: a gradient is {worst:.1e} from TRL's")


def save_adapter(scratch, is_new, **options):
    lora = LoraConfig("CAUSAL_LM", r=4, init_lora_weights=is_new, **options)
    model = get_peft_model(load(scratch / "base"), lora)
    model.save_pretrained(scratch / "start")


def run(name, source, rate, layout, adapter=None):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "base").symlink_to(source)
        (scratch / "pairs.json").write_text(json.dumps(RECORDS))
        # TRL would also train the line break that this template puts after the last end token.
        tokenizer = AutoTokenizer.from_pretrained(pretrained())
        make(pretrained(), scratch, scratch / "pairs.json")
        tokenizer.chat_template = tokenizer.chat_template.replace(
            "'<|im_end|>' + '\n'",
            "'<|im_end|>' + ('' if loop.last and not add_generation_prompt else '\n')",
        )
        if adapter is not None:
            save_adapter(scratch, **adapter)
        check(name, scratch, tokenizer, rate, layout, adapter is not None)


def main():
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    disable_progress_bars()
    warnings.simplefilter("ignore", UserWarning)
    torch.manual_seed(0)
    piped = "--mesh dp=2,pp=2 --accum 2 --zero 3"
    everything = "--mesh tp=2,pp=2,cp=2 --micro-batch 2 --accum 2 --zero 3 --recompute full"
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
        config = Gemma2Config(
            vocab_size=49152, **sizes, final_logit_softcapping=2.0, initializer_range=0.2
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        run("a small Gemma 2", folder, 0.05, everything)
        trained = {"is_new": False, "target_modules": ["q_proj", "down_proj"]}
        run("its trained adapter", folder, 0.05, everything, trained)
    run("SmolLM2", pretrained(), 1e-4, piped)
    run("SmolLM2 with LoRA", pretrained(), 0.02, piped, {"is_new": True})


if __name__ == "__main__":
    main()
