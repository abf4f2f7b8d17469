#!/usr/bin/env python3
"""Turn text, conversations or preferences into Megatron token files with a Hugging Face tokenizer.

JSON lines, JSON arrays, CSV and Parquet hold an example in each record. Any other file is one
document of text. Each may be compressed. docs/tokenizing.md lists the forms of records.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from operator import add
from pathlib import Path

from zeropar_tokens import InputError
from zeropar_tokens.encoding import Encoder
from zeropar_tokens.forms import Chat, Choices, FormReader, Text
from zeropar_tokens.megatron import Passage, TokenWriter
from zeropar_tokens.records import Record, Source, opened
from zeropar_tokens.templates import Document, Template

BATCH = 256  # So many records are tokenized at once.


class Job:
    def __init__(self, options: argparse.Namespace, name: str, open_files: ExitStack) -> None:
        self.encoder = Encoder(options.tokenizer, options.end_token)
        if options.chat and not self.encoder.tokenizer.chat_template:
            raise InputError(f"{options.tokenizer} has no chat template; leave out --chat")
        keys = (options.text_key, options.prompt_key, options.answer_key)
        self.forms = FormReader(Choices(options.chat, *keys, options.ignore))
        self.notes: Counter[str] = Counter()  # It counts what befell the records, by the sentence.
        self.template = Template(self.encoder.tokenizer, self.notes)
        folder = Path(name).parent
        folder.mkdir(parents=True, exist_ok=True)
        draft = open_files.enter_context(
            tempfile.TemporaryDirectory(".tmp", ".unfinished-", folder)
        )
        self.output, self.rejected = (
            TokenWriter(name + suffix, Path(draft, part), self.encoder.largest_id, open_files)
            for suffix, part in [("", "tokens"), (".rejected", "rejected")]
        )
        self.has_preferences: bool | None = None  # The first example decides.
        self.first_masked: Passage | None = None

    def read(self, path: Path) -> None:
        from tqdm import tqdm  # It comes with transformers.

        before, size = len(self.output.lengths), path.stat().st_size
        pace = 0.2 if sys.stderr.isatty() else 30  # A log gets a line now and then.
        bar = tqdm(desc=path.name, total=size, unit="B", unit_scale=True, delay=1, mininterval=pace)
        with opened(path) as source, bar:
            for _ in self.steps(source):
                if source.stored.seekable():
                    bar.update(source.stored.tell() - bar.n)
        if len(self.output.lengths) == before:
            raise InputError(f"{path} has no text, or no answer to train")

    def steps(self, source: Source) -> Iterator[None]:
        """Writes the file's tokens, and pauses after each piece."""
        if source.records:
            records = source.records()
            while batch := list(islice(records, BATCH)):
                self.add(batch)
                yield
            return
        if self.forms.choices.chat:
            raise InputError(
                f"{source.path} is plain text, but --chat needs .jsonl, .json, .csv or .parquet"
            )
        self.keep_to_one_kind(is_preference=False)
        for passage in self.encoder.of_stream(source.text(by_line=False)):
            self.output.add(passage)
            yield

    def keep_to_one_kind(self, is_preference: bool) -> None:
        if self.has_preferences not in (None, is_preference):
            raise InputError("chosen and rejected pairs cannot share an output with other examples")
        self.has_preferences = is_preference

    def add(self, batch: list[Record]) -> None:
        kept: list[Text | Document] = []
        rejected: list[Text | Document] = []
        for place, record in batch:
            try:
                sides = [self.laid_out(example) for example in self.forms.examples(record)]
                self.keep_to_one_kind(is_preference=len(sides) == 2)
                if len(sides) == 2 and list(map(len, sides)) != [1, 1]:
                    raise InputError('"chosen" and "rejected" must each be one answer')
            except (InputError, RecursionError) as error:
                raise InputError(f"{place}: {error}") from None
            kept += sides[0]
            rejected += sides[1] if len(sides) == 2 else []
        for passage in self.encoder.of_batch(kept):
            self.output.add(passage)
            self.first_masked = self.first_masked or (passage if passage.mask else None)
        for passage in self.encoder.of_batch(rejected):
            self.rejected.add(passage)

    def laid_out(self, example: Text | Chat) -> list[Text | Document]:
        if isinstance(example, Chat):
            return [*self.template.documents(example)]
        if example.text.strip():
            return [example]
        self.notes["blank texts are left out"] += 1
        return []

    def publish(self) -> list[TokenWriter]:
        writers = [self.output, self.rejected] if self.has_preferences else [self.output]
        for writer in writers:
            writer.finish()
        # Old rejected answers go first, so that they are never paired with new chosen ones.
        for part in ("bin", "idx", "mask"):
            Path(f"{self.rejected.name}.{part}").unlink(missing_ok=True)
        for writer in writers:
            writer.publish()
        return writers

    def report(self, writers: list[TokenWriter]) -> None:
        encoder = self.encoder
        if self.first_masked:
            print("The first example, with what is trained in [[brackets]]:")
            print(encoder.marked(self.first_masked), end="\n\n")
        for writer in writers:
            print(writer.summary())
        for note, count in self.notes.items():
            print(count, note)
        if unread := self.forms.left_out:
            named = [f"{json.dumps(key)} ({count} times)" for key, count in unread.most_common(20)]
            print("These fields were not read:", ", ".join(named + ["..."] * (len(unread) > 20)))
        if self.has_preferences:
            longest = max(map(add, self.output.lengths, self.rejected.lengths))
            print(f"train --dpo packs whole pairs, and needs a --seq of {longest} or more")
        elif self.output.masked:
            print(f"train packs whole examples, and needs a --seq of {self.output.longest} or more")
        elif encoder.ends_early:
            print(
                f"{encoder.end_text} also occurs inside documents, so --eod would cut them there; "
                "to use --eod, choose another --end-token"
            )
        else:
            print(f"To keep the documents apart, train with --eod {encoder.end}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--tokenizer", required=True, help="a model folder, or a name on the hub")
    parser.add_argument("--output", required=True, metavar="NAME", help="for NAME.bin and NAME.idx")
    parser.add_argument(
        "--chat",
        action="store_true",
        help="apply the chat template to plain prompts and answers too",
    )
    parser.add_argument("--end-token", help="ends each document; by default the tokenizer's EOS")
    for key in ("text", "prompt", "answer"):
        parser.add_argument(f"--{key}-key", metavar="KEY", help=f"the field that has the {key}")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="KEY", help="a field not to read"
    )
    options = parser.parse_args(arguments)
    name = options.output.removesuffix(".bin")
    if name.endswith("/") or not name:
        parser.error(f"--output needs a name for the files, such as {name}tokens")
    try:
        for path in options.files:
            path.stat()  # A missing file is named before hours go into the others.
        with ExitStack() as open_files:
            job = Job(options, name, open_files)
            for path in options.files:
                job.read(path)
            writers = job.publish()
    except (InputError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    job.report(writers)


if __name__ == "__main__":
    main()
