"""Check examples/make_tokens.py against the tokenizers themselves, and then the loss of the `train`
program named as the argument against transformers' with the same labels masked."""

import json
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from round_trip import TEXT, TOLERANCE, compare, load, pretrained, require
from transformers import AutoTokenizer, Qwen2Config, logging

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import make_tokens  # noqa: E402
from zeropar_tokens.records import CHUNK  # noqa: E402

# SentencePiece, with ids above 2^16, and tokens of its own around a text.
WIDE = "FacebookAI/xlm-roberta-base"
ROWS, SEQ, IGNORED = 2, 64, -100
PAIRS = [
    ("What is the capital of France?", " Paris."),
    ("Name three primes.\n", "Two, three and five, of which only the first is even."),
    ("Übersetze: 猫 🐈", " cat"),
    ("Finish the word: tokeni", "zation"),
] * 2


def save(path: Path, content: str | bytes) -> Path:
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save_pairs(scratch: Path) -> Path:
    lines = [json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in PAIRS]
    return save(scratch / "pairs.jsonl", "\n".join(lines))


def make(tokenizer: object, scratch: Path, *arguments: object) -> list[list[int]]:
    flags = ["--tokenizer", tokenizer, "--output", scratch / "out", *arguments]
    make_tokens.main(list(map(str, flags)))
    return documents_of(scratch / "out")


def documents_of(name: Path) -> list[list[int]]:
    """The ids of each document, found as Megatron finds them."""
    index = Path(f"{name}.idx").read_bytes()
    code, count = struct.unpack_from("<BQ", index, 17)
    ids = np.fromfile(f"{name}.bin", {4: "<i4", 8: "<u2"}[code])
    lengths = np.frombuffer(index, "<i4", count, 34)
    starts = np.frombuffer(index, "<i8", count, 34 + 4 * count) // ids.itemsize
    bounds = np.frombuffer(index, "<i8", -1, 34 + 12 * count)
    return [
        ids[starts[first] : starts[end - 1] + lengths[end - 1]].tolist()
        for first, end in zip(bounds[:-1], bounds[1:], strict=True)
    ]


def check_text(name: object, scratch: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    long = (TEXT.read_text() + "猫が好き。\n") * (CHUNK // TEXT.stat().st_size * 2 + 4)
    texts = [long, "one\ntwo\u2028Ü", *(f"line {i}" for i in range(make_tokens.BATCH + 1))]
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in [*texts[1:], ""]]
    files = [
        save(scratch / "long.txt", "\ufeff" + long.replace("\n", "\r\n")),
        save(scratch / "lines.JSONL", "\ufeff" + "\r\n \r\n".join(lines)),
    ]
    end = [] if name == WIDE else [tokenizer.eos_token_id]
    expected = [ids + end for ids in tokenizer(texts, verbose=False).input_ids]
    require(name != WIDE or max(expected[0]) >= 1 << 16, "no id needs more than 16 bits")
    require(make(name, scratch, *files) == expected, f"the ids of {name} differ")
    require(not (scratch / "out.mask").exists(), "plain text has a mask")


def check_pairs(source: Path, scratch: Path, chat: bool) -> tuple[list[int], list[int]]:
    """The ids and the labels, by the characters that each token stands for."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    documents, labels = [], []
    for prompt, answer in PAIRS:
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        text = tokenizer.apply_chat_template(turns, tokenize=False) if chat else prompt + answer
        text = text.removesuffix(tokenizer.eos_token + "\n")  # the template's own end
        encoded = tokenizer(text + tokenizer.eos_token, return_offsets_mapping=True)
        documents.append(encoded.input_ids)
        for token, (_, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
            labels.append(token if end > text.rindex(answer) else IGNORED)
    made = make(source, scratch, save_pairs(scratch), *["--chat"] * chat)
    require(made == documents, f"the ids of pairs differ, with chat={chat}")
    mask = (scratch / "out.mask").read_bytes()[:-8]
    require(mask == bytes(x != IGNORED for x in labels), f"the mask differs, with chat={chat}")
    return sum(documents, []), labels


def check_refusals(source: Path, scratch: Path) -> None:
    def outputs() -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in scratch.glob("out.*")}

    def refused(cause: str, tokenizer: object, *arguments: object) -> None:
        message = "nothing"
        try:
            make(tokenizer, scratch, *arguments)
        except SystemExit as stop:
            message = str(stop.code)
        require(cause in message, f"expected {cause}, but it said {message}")
        require(outputs() == before, f"the output changed after {message}")
        require(not list(scratch.glob(".*")), f"a draft is left after {message}")

    before, good = outputs(), b'{"text": "a"}\n\n'
    for content, cause in [
        (good + b'{"text": "a', "bad.jsonl:3: Unterminated"),
        (good + b'["a"]', "bad.jsonl:3: each line"),
        (good + b'{"text": "\xe9"}', "bad.jsonl:3: not UTF-8"),
        (good + b'{"text": "\\ud83d"}', 'bad.jsonl:3: "text" must be text'),
        (good + b'{"prompt": "a", "answer": 4}', 'bad.jsonl:3: "answer" must be text'),
        (good + b'{"prompt": "a", "reply": "b"}', 'bad.jsonl:3: no "answer"'),
        (b"\n", "bad.jsonl has no text"),
    ]:
        refused(cause, source, save(scratch / "bad.jsonl", content))
    refused("bad.txt:1: not UTF-8", source, save(scratch / "bad.txt", "a".encode("utf-16")))
    refused("LICENSE is plain text", source, TEXT, "--chat")
    refused("absent.txt", source, scratch / "absent.txt")
    refused("<none>", source, TEXT, "--end-token", "<none>")
    Qwen2Config().save_pretrained(scratch / "bare")
    refused("bare has no tokenizer", scratch / "bare", TEXT)


def only_step(source: Path, scratch: Path, flags: str) -> Any:
    """The metrics of a run on out.bin that takes one step."""
    metrics = scratch / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    files = ["--model", source, "--data", scratch / "out.bin", "--metrics", metrics]
    words = f"--backend cpu --zero 3 --precision fp32 {flags}".split()
    subprocess.run([sys.argv[1], *words, *map(str, files)], check=True, stdout=subprocess.DEVNULL)
    [step] = map(json.loads, metrics.read_text().splitlines())
    return step


def check_loss(source: Path, model: Any, ids: list[int], labels: list[int], scratch: Path) -> None:
    """The rows have different numbers of labels, and go to different ranks."""

    def loss(targets: list[int]) -> float:
        shifted = torch.tensor(targets[1 : ROWS * SEQ + 1]).view(ROWS, SEQ)
        inputs = torch.tensor(ids[: ROWS * SEQ]).view(ROWS, SEQ)
        with torch.no_grad():
            return float(model(inputs, labels=shifted, shift_labels=shifted).loss)

    masked = loss(labels)
    require(abs(loss(ids) - masked) > 10 * TOLERANCE * masked, "the mask makes no difference")
    flags = f"--seq {SEQ} --steps 1 --mesh dp={ROWS} --no-shuffle --packing stream"
    compare("masked pairs", only_step(source, scratch, flags)["loss"], masked)


def check_packed_loss(source: Path, model: Any, labels: list[int], scratch: Path) -> None:
    """One step on all the rows, against transformers on each conversation alone."""
    counted, rest = sum(label != IGNORED for label in labels), iter(labels)
    loss, hits = 0.0, 0
    for ids in documents_of(scratch / "out"):
        targets = torch.tensor([[next(rest) for _ in ids]])
        output = model(torch.tensor([ids]), labels=targets, num_items_in_batch=counted)
        output.loss.backward()
        loss += output.loss.item()
        hits += int((output.logits[:, :-1].argmax(-1) == targets[:, 1:]).sum())
    norm = sum(p.grad.double().norm() ** 2 for p in model.parameters()) ** 0.5
    flags = f"--seq 160 --epochs 1 --mesh dp=2 --micro-batch 2 --lr 0 --eval-data {scratch}/out.bin"
    step = only_step(source, scratch, flags)
    compare("their accuracy", step["eval_statistics"]["accuracy"], hits / counted)
    compare("packed conversations", step["loss"], loss)
    compare("the norm of their gradient", step["grad_norm"], float(norm))


def main() -> None:
    logging.disable_progress_bar()
    source = pretrained()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        check_pairs(source, scratch, chat=False)
        check_refusals(source, scratch)
        check_text(source, scratch)  # over the pairs, whose mask must go
        check_text(WIDE, scratch)
        ids, labels = check_pairs(source, scratch, chat=True)
        print("make_tokens.py gives the tokenizers' own ids")
        check_loss(source, load(source), ids, labels, scratch)
        check_packed_loss(source, load(source), labels, scratch)


if __name__ == "__main__":
    main()
