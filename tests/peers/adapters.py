"""Take LoRA adapters from PEFT through the `train` program named as the argument, and back.

One step of SGD at a rate of 1 subtracts the gradient, so the exported adapter shows all of it.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from round_trip import load, require
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, Phi3Config, logging

SIZES = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0}
TIED = LlamaConfig(**SIZES, intermediate_size=24, tie_word_embeddings=True, pad_token_id=3)
BIASED = LlamaConfig(**SIZES, intermediate_size=24, attention_bias=True)
FUSED = Phi3Config(**SIZES, intermediate_size=24, pad_token_id=0)
GPT = GPT2Config(**SIZES, n_positions=16, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
TABLE, HEAD, TIES = "embed_tokens", "lm_head", {"ensure_weight_tying": True}
FROM_PEFT = [
    (TIED, [TABLE], {}),
    (TIED, [HEAD, "v_proj"], {}),
    (TIED, [TABLE, HEAD], {}),
    (TIED, [TABLE, HEAD], TIES),
    (TIED, ["v_proj"], {"modules_to_save": [TABLE, HEAD]}),
    (TIED, ["v_proj"], {"modules_to_save": [TABLE]}),
    (TIED, ["v_proj"], {"modules_to_save": [HEAD]}),
    (TIED, ["v_proj"], {"modules_to_save": [TABLE, HEAD], **TIES}),
    (TIED, [HEAD], {"modules_to_save": [TABLE]}),
    (BIASED, [TABLE, HEAD], {}),
    (BIASED, ["q_proj", "o_proj"], {"lora_bias": True}),
    (FUSED, ["qkv_proj", HEAD], {"lora_bias": True}),
    (GPT, ["wte", "wpe", HEAD], {}),
    (GPT, ["c_attn", "c_proj"], {"lora_bias": True}),
    (GPT, ["c_fc"], {"modules_to_save": ["wte"], **TIES}),
    (GPT, ["c_fc"], {"modules_to_save": [HEAD], **TIES}),
]
FROM_FLAGS = [
    (TIED, "r=4"),
    (TIED, "r=4,trainable=embed_tokens"),
    (TIED, "r=4,trainable=lm_head"),
    (TIED, "r=4,targets=lm_head,trainable=embed_tokens"),
    (TIED, "r=4,targets=embed_tokens,tying=adapter"),
    (GPT, "r=4,trainable=wte"),
]
ROWS, SEQ = 4, 8
LAYOUT = "--mesh dp=2,tp=2,pp=2 --zero 3 --sequence-parallel --accum 2"


def train(scratch, flags):
    """The last step's loss."""
    fixed = f"--backend cpu --precision fp32 --seq {SEQ} --no-shuffle --optimizer sgd --clip 0"
    command = f"{fixed} --model base --data ids.bin --metrics log {LAYOUT} {flags}"
    program = Path(sys.argv[1]).resolve()
    subprocess.run([program, *command.split()], check=True, cwd=scratch, stdout=subprocess.DEVNULL)
    return json.loads((scratch / "log").read_text().splitlines()[-1])["loss"]


def prepare(config, scratch):
    """Returns a batch, which the data file holds several times."""
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in key else 0.0, 0.3)
    model.save_pretrained(scratch / "base")
    ids = torch.randint(config.vocab_size, (ROWS * SEQ,)).repeat(5)
    ids.numpy().astype("<u2").tofile(scratch / "ids.bin")
    return ids[: ROWS * SEQ].view(ROWS, SEQ), ids[1 : ROWS * SEQ + 1]


def loss_of(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]).logits.flatten(0, 1), batch[1])


def require_loss(name, model, batch, expected):
    loss = loss_of(model, batch).item()
    require(abs(loss - expected) <= 1e-5 * expected, f"{name}: {loss} is not {expected}")


def check_export(name, scratch, batch, expected):
    """PEFT and transformers load it, and what PEFT saves of it is whole."""
    folder, again = scratch / "exported", scratch / "again"
    model = AutoPeftModelForCausalLM.from_pretrained(folder)
    require_loss(f"{name} in PEFT", model, batch, expected)
    require_loss(
        f"{name} in transformers", AutoModelForCausalLM.from_pretrained(folder), batch, expected
    )
    model.save_pretrained(again)
    saved = AutoPeftModelForCausalLM.from_pretrained(again)
    require_loss(f"{name}, saved again", saved, batch, expected)
    ours = train(scratch, "--adapter again --steps 1")
    require(abs(ours - expected) <= 1e-5 * expected, f"{name}, back in train: {ours}")
    return model


def check_from_peft(config, targets, options, scratch):
    name, batch = f"{config.model_type} {targets} {options}", prepare(config, scratch)
    lora = LoraConfig("CAUSAL_LM", r=2, lora_alpha=3, target_modules=targets, **options)
    model = get_peft_model(load(scratch / "base"), lora)
    trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
    with torch.no_grad():
        for parameter in trained.values():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(scratch / "start")
    loss = loss_of(model, batch)
    loss.backward()
    ours = train(scratch, "--adapter start --steps 1 --lr 1 --export exported")
    require(abs(ours - loss.item()) <= 1e-5 * ours, f"{name}: {ours} is not {loss.item()}")

    before = {key: p.detach().clone() for key, p in trained.items()}
    with torch.no_grad():  # Tied factors share their memory, and so take both gradients.
        for parameter in trained.values():
            parameter.sub_(parameter.grad)
    after = loss_of(model, batch).item()
    exported = dict(check_export(name, scratch, batch, after).named_parameters())
    errors = [(exported[k] - p).norm() / (before[k] - p).norm() for k, p in trained.items()]
    require(max(errors) <= 1e-4, f"{name}: a gradient is {max(errors):.1e} from PEFT's")
    if config is not FUSED:  # Its layers have no bias to merge into.
        train(scratch, "--adapter start --steps 1 --lr 1 --export merged --export-merged")
        require_loss(f"{name}, merged", load(scratch / "merged"), batch, after)
    print(f"{name}: the gradients are at most {max(errors):.1e} from PEFT's")


def check_from_flags(config, lora, scratch):
    batch = prepare(config, scratch)
    expected = train(scratch, f"--lora {lora} --lr 0.3 --steps 4")
    train(scratch, f"--lora {lora} --lr 0.3 --steps 3 --export exported")
    untrained = loss_of(load(scratch / "base"), batch).item()
    require(abs(untrained - expected) > 1e-3 * expected, f"{lora} trained too little")
    check_export(lora, scratch, batch, expected)
    print(f"{config.model_type} {lora}: it loads, and survives being saved again")


def main():
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    warnings.simplefilter("ignore", UserWarning)
    torch.manual_seed(0)
    for check, cases in ((check_from_peft, FROM_PEFT), (check_from_flags, FROM_FLAGS)):
        for case in cases:
            with tempfile.TemporaryDirectory() as scratch:
                check(*case, Path(scratch))


if __name__ == "__main__":
    main()
