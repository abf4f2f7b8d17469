#!/usr/bin/env -S python3 -B
"""Stands in for make_tokens.py in guides.sh, with no transformers. Each byte gives one small id."""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
from zeropar_tokens.megatron import Passage, TokenWriter

END, LARGEST_ID = 2, 39


def passage(prompt, answer):
    ids = [END + 1 + byte % (LARGEST_ID - END) for byte in (prompt + answer).encode()]
    return Passage([*ids, END], mask=bytes(len(prompt.encode())))


def passages(record):
    """Each is listed under the suffix of the files that it goes to."""
    if "text" in record:
        return {"": passage("", record["text"])}
    if "messages" in record:
        return {"": passage(*(message["content"] for message in record["messages"]))}
    prompt = record["prompt"]
    return {"": passage(prompt, record["chosen"]), ".rejected": passage(prompt, record["rejected"])}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--output", required=True)
    parser.add_argument("--chat", action="store_true")
    options = parser.parse_args()
    records = [passages(json.loads(line)) for line in options.file.read_bytes().splitlines()]
    Path(options.output).parent.mkdir(exist_ok=True)
    for suffix in records[0]:
        with tempfile.TemporaryDirectory(dir=".") as draft, ExitStack() as files:
            writer = TokenWriter(options.output + suffix, Path(draft, "tokens"), LARGEST_ID, files)
            for record in records:
                writer.add(record[suffix])
            writer.finish()
            writer.publish()


if __name__ == "__main__":
    main()
