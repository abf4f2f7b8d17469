"""The README's three commands on a real model, with the `train` program named as the argument.

The guides' calls of make_tokens.py run here too, because tests/docs/guides.sh has no tokenizer.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from peft import PeftModel
from round_trip import load, pretrained, require
from transformers import AutoTokenizer, logging

ROOT = Path(__file__).parents[2]
QUESTION = "Who are you?"
ANSWER = "I am Zéro 🐈, the parallel cat."


def commands_under(page, heading):
    """The lines of the first shell block after that heading."""
    section = (ROOT / page).read_text().split(f"# {heading}\n")[1]
    return re.search(r"```sh\n(.*?)```", section, re.S)[1].splitlines()


def shell(command, scratch, typed=None):
    """It runs as the README writes it, but with a train that is already built."""
    train = str(Path(sys.argv[1]).resolve())
    command = command.replace("examples/run.sh", train)
    command = re.sub(r"examples/(\w+\.py)", rf"{sys.executable} {ROOT}/examples/\1", command)
    environment = {**os.environ, "ZEROPAR_TRAIN": train, "model": str(pretrained())}
    options = {"cwd": scratch, "env": environment, "input": typed, "text": True}
    return subprocess.run(
        ["bash", "-ec", command], check=True, stdout=subprocess.PIPE, **options
    ).stdout


def answers_of(model, questions, most):
    tokenizer, messages = AutoTokenizer.from_pretrained(pretrained()), []
    for question in questions:
        messages.append({"role": "user", "content": question})
        asked = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**asked, max_new_tokens=most, do_sample=False)[
            0, asked.input_ids.shape[1] :
        ]
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
        )
    return "".join(message["content"] + "\n" for message in messages[1::2])


def check_other_token_files(scratch):
    *preparation, _ = commands_under("docs/finetuning.md", "On preferences")
    shell("\n".join(preparation), scratch)
    require((scratch / "data/pairs.rejected.bin").exists(), "the guide's pairs were not written")

    tokenize, train, *_ = commands_under("docs/pretraining.md", "A real model and a real corpus")
    (scratch / "corpus.jsonl").write_text('{"text": "Once upon a time..."}\n')
    advice = re.search(r"--eod \d+", shell(tokenize, scratch))[0]
    require(f" {advice} " in train, f"the pretraining guide lacks {advice}")


def main():
    logging.disable_progress_bar()
    commands = commands_under("README.md", "Fine-tuning a model on your conversations")
    require(len(commands) == 3, "the README does not have three commands")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        check_other_token_files(scratch)
        shell("\n".join(commands_under("docs/finetuning.md", "Sample conversations")), scratch)

        questions = [QUESTION, "Write a line about cats, in French, with an emoji."]
        untuned = 'examples/chat.py --model "$model" --max-new-tokens 48 -- --precision fp32'
        before = shell(untuned, scratch, "\n\n".join(questions))
        require(before == answers_of(load(pretrained()), questions, 48), f"it said {before}")

        after = [shell(command, scratch) for command in commands][-1]
        print(f"Before: {before.splitlines()[0]}\nAfter: {after}", end="")
        require(after == ANSWER + "\n", "the model did not learn its answer")
        tuned = PeftModel.from_pretrained(load(pretrained()), scratch / "tuned")
        require(after == answers_of(tuned, [QUESTION], 48), "PEFT gives another answer")


if __name__ == "__main__":
    main()
