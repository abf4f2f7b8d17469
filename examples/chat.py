#!/usr/bin/env python3
"""Ask a model, with or without an adapter. With no --prompt, each line of input is a turn.

Hugging Face's tokenizer applies the chat template, and zeropar's train --generate computes the
answer. Arguments after -- go to that program, as in: -- --precision bf16
"""

import argparse
import io
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from zeropar_tokens import InputError
from zeropar_tokens.encoding import load_tokenizer, printable

SAMPLING = {
    "temperature": (float, "sample at this temperature; by default, take the likeliest token"),
    "top_k": (int, "sample only from the N likeliest tokens"),
    "top_p": (float, "sample only from the likeliest tokens whose probabilities add up to X"),
    "repetition_penalty": (float, "above 1, tokens that have occurred become less likely"),
}


def end_ids(model: Path, tokenizer: Any) -> set[int]:
    """The tokenizer's end token, and those at which transformers would stop."""
    ids = {tokenizer.eos_token_id}
    for path in (model / "generation_config.json", model / "config.json"):
        try:
            listed = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
        if listed is not None:
            ids.update(listed if isinstance(listed, list) else [listed])
            break
    return ids - {None}


def train_program() -> Path:
    """In a checkout, run.sh builds it. An installation has this script in share/zeropar."""
    here = Path(__file__).resolve().parent
    return here / "run.sh" if here.name == "examples" else here.parents[1] / "bin/zeropar-train"


def command(options: argparse.Namespace, ends: set[int]) -> list[str]:
    keys = {key: getattr(options, key) for key in ("max_new_tokens", *SAMPLING)}
    keys["end"] = "+".join(map(str, sorted(ends))) or None
    return [
        os.environ.get("ZEROPAR_TRAIN") or str(train_program()),
        *("--model", str(options.model.absolute()), "--seed", str(options.seed)),
        *(["--adapter", str(options.adapter)] if options.adapter else []),
        *("--generate", ",".join(f"{k}={v}" for k, v in keys.items() if v is not None)),
        *options.flags,
    ]


def generated(output: IO[str]) -> Iterator[int]:
    """One answer's ids as they come. A space follows each, and a line break the last."""
    word = ""
    while (character := output.read(1)) != "\n":
        if not character:
            raise EOFError
        word += character
        if character == " ":
            yield int(word)
            word = ""


class Conversation:
    def __init__(self, tokenizer: Any, ends: set[int], system: str | None) -> None:
        self.tokenizer, self.ends = tokenizer, ends
        self.messages = [{"role": "system", "content": system}] if system is not None else []
        if self.messages and not tokenizer.chat_template:
            raise InputError("--system needs a chat template, and the model has none")

    def prompt(self, text: str) -> list[int]:
        """A model with no template only continues the text."""
        from jinja2 import TemplateError  # It comes with the templates.

        if any("\ud800" <= character <= "\udfff" for character in text):
            raise InputError("the prompt has bytes that are not valid in this terminal's encoding")
        self.messages.append({"role": "user", "content": text})
        if not self.tokenizer.chat_template:
            return list(self.tokenizer.encode(text))
        try:
            asked = self.tokenizer.apply_chat_template(
                self.messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise InputError(f"the chat template refuses the conversation: {error}") from None
        return list(self.tokenizer.encode(asked, add_special_tokens=False))

    def show_answer(self, tokens: Iterator[int]) -> None:
        ids: list[int] = []
        text = shown = ""
        has_ended = False
        for token in tokens:
            has_ended = token in self.ends
            ids += [] if has_ended else [token]
            text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            # A character may take several tokens, and is shown once it is whole.
            whole = text.rstrip("\ufffd")
            print(printable(whole[len(shown) :]), end="", flush=True)
            shown = max(shown, whole, key=len)
        print(printable(text[len(shown) :]), flush=True)
        if not has_ended:
            print(
                f"The answer was cut off after {len(ids)} tokens; see --max-new-tokens",
                file=sys.stderr,
            )
        self.messages.append({"role": "assistant", "content": text})


def typed_turns() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def chat(options: argparse.Namespace) -> int:
    """Returns train's status. That program has then printed its own error."""
    if not (options.model / "config.json").exists():
        is_adapter = (options.model / "adapter_config.json").exists()
        cure = f"; name its base model, and add --adapter {options.model}" if is_adapter else ""
        raise InputError(f"{options.model} is no model folder, since it has no config.json{cure}")
    has_own = options.adapter and (options.adapter / "tokenizer_config.json").exists()
    tokenizer = load_tokenizer(str(options.adapter if has_own else options.model))
    ends = end_ids(options.model, tokenizer)
    conversation = Conversation(tokenizer, ends, options.system)
    pipe = subprocess.PIPE
    with subprocess.Popen(command(options, ends), stdin=pipe, stdout=pipe, bufsize=0) as train:
        assert train.stdin and train.stdout
        answers = io.TextIOWrapper(train.stdout)
        try:
            for text in typed_turns() if options.prompt is None else [options.prompt]:
                ids = conversation.prompt(text)
                if not ids:
                    raise InputError("the prompt is empty")
                train.stdin.write(" ".join(map(str, [*ids, "\n"])).encode())
                conversation.show_answer(generated(answers))
        except (EOFError, BrokenPipeError):
            train.stdout.close()
            train.stdin.close()
            return train.wait() or 1
    return train.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, type=Path, metavar="DIR", help="a model folder")
    parser.add_argument("--adapter", type=Path, metavar="DIR", help="a PEFT folder for that model")
    parser.add_argument("--prompt", metavar="TEXT", help="answer this, and stop")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    for key, (kind, meaning) in SAMPLING.items():
        flag = "--" + key.replace("_", "-")
        parser.add_argument(flag, type=kind, metavar="N" if kind is int else "X", help=meaning)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the seed for sampling")
    parser.add_argument("flags", nargs="*", metavar="FLAG", help="for train, after --")
    try:
        sys.exit(chat(parser.parse_args()))
    except (InputError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
