"""Check examples/make_tokens.py on conversations: its ids and masks against transformers and TRL,
under the templates of many models, and that every form of the same data gives the same files."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import tempfile
from pathlib import Path

import pandas
import pyarrow
import trl
from datasets import Dataset
from round_trip import PRETRAINED, require
from token_files import documents_of, make, save
from transformers import AutoTokenizer
from trl.data_utils import extract_prompt

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
CONTROL_TOKENS = {
    "smollm2": ["<|im_end|>"],
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>", "<think>", "</think>"],
    "llama3": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    "llama3_1": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    "gemma3": ["<end_of_turn>", "<start_of_turn>"],
    "phi3": ["<|endoftext|>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"],
    "mistral_7b_v0_3": ["</s>", "[INST]", "[/INST]"],
    "deepseek_r1_distill": ["<｜end▁of▁sentence｜>", "<｜Assistant｜>", "<think>", "</think>"],
}


def turns(*contents, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    roles = ["user", "assistant"] * len(contents)
    return messages + [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


CHATS = [
    turns("Add.\n\n2, 2", "4"),
    turns('Übersetze: "猫"; 🐈', "cat", "And\ndog?", "犬, I think.", system="Be brief."),
    turns("NA", "null", "Why?", "No reason.", "Fine.", "Goodbye."),
]
TOOL = {"name": "weather", "description": "Looks it up.", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
WITH_TOOL = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        {"role": "user", "content": "Is it cold?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": CALL}],
        },
        {"role": "tool", "content": 'It is "mild".'},
        {"role": "assistant", "content": "No."},
    ],
}


class Bench:
    """SmolLM2's tokenizer with another model's template. The first control token is the EOS."""

    def __init__(self, scratch, template):
        self.scratch, self.template, self.folder = scratch, template, scratch / template
        self.tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
        self.tokenizer.add_tokens(CONTROL_TOKENS[template], special_tokens=True)
        self.tokenizer.eos_token = CONTROL_TOKENS[template][0]
        self.tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
        self.tokenizer.save_pretrained(self.folder)

    def run(self, data, *flags):
        """The ids and the mask of each document. `data` is a file, or records."""
        if isinstance(data, list):
            data = save(self.scratch / "in.jsonl", "\n".join(map(json.dumps, data)))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            make(self.folder, self.scratch, data, *flags)
        self.printed = printed.getvalue()
        return self.stored("out")

    def stored(self, name):
        mask = iter((self.scratch / f"{name}.mask").read_bytes())
        return [(ids, [next(mask) for _ in ids]) for ids in documents_of(self.scratch / name)]

    def trained(self, documents):
        return [
            self.tokenizer.decode([i for i, counts in zip(*document, strict=True) if counts])
            for document in documents
        ]

    def through_end(self, ids, mask):
        """Nothing follows the last end token in a token file."""
        end = len(ids) - ids[::-1].index(self.tokenizer.eos_token_id)
        return ids[:end], mask[:end]

    def completion(self, messages):
        """The last answer alone, as TRL's trainer masks a prompt and its completion."""
        encode = self.tokenizer.apply_chat_template
        prompt = encode(messages[:-1], add_generation_prompt=True).input_ids
        ids = encode(messages).input_ids
        length = trl.data_utils.common_prefix_length(prompt, ids)
        return self.through_end(ids, [0] * length + [1] * (len(ids) - length))

    def refuses(self, cause, data, *flags):
        before, message = (self.scratch / "out.bin").read_bytes(), "nothing"
        try:
            self.run(data, *flags)
        except SystemExit as stop:
            message = str(stop.code)
        require(cause in message, f"expected {cause}, but it said {message}")
        require((self.scratch / "out.bin").read_bytes() == before, f"{message} changed the output")


def check_assistant_masks(bench, records):
    """TRL's training templates mark the answers, and transformers turns the marks into a mask."""
    marked = (TEMPLATES / f"{bench.template}_training.jinja").read_text()
    for record, (ids, mask) in zip(records, bench.run(records), strict=True):
        theirs = bench.tokenizer.apply_chat_template(
            record["messages"],
            tools=record.get("tools"),
            chat_template=marked,
            return_assistant_tokens_mask=True,
        )
        their_ids, their_mask = bench.through_end(theirs.input_ids, theirs.assistant_masks)
        require(ids == their_ids, f"the ids differ under {bench.template}")
        # TRL also trains the line break after an end token, which a model never has to write.
        for i in range(1, len(ids)):
            if bench.tokenizer.decode(ids[i - 1 : i + 1]).endswith(("|>\n", "_turn>\n")):
                counted = their_mask[i - 1] and their_mask[i]
                their_mask[i] = mask[i] if counted else their_mask[i]
        their_mask[-1] = 1  # The EOS that ends a document counts, also after Phi's own end token.
        require(mask == their_mask, f"the mask differs under {bench.template}: {bench.printed}")


def check_rewriting_templates(scratch):
    thoughtful = turns(
        "2+2?", "<think>\nPairs.\n</think>\n\n4", "3+3?", "<think>\nMore.\n</think>\n\n6"
    )
    apart = turns("2+2?", "4", "3+3?", "6")
    apart[1]["reasoning_content"], apart[3]["thinking"] = "Pairs.", "More."

    qwen = Bench(scratch, "qwen3")
    expected = [qwen.completion(thoughtful[:2]), qwen.completion(thoughtful)]
    for messages in (thoughtful, apart):
        require(qwen.run([{"messages": messages}]) == expected, "Qwen3's turns differ from TRL's")
    require("several documents" in qwen.printed, "the split is not reported")

    deepseek = Bench(scratch, "deepseek_r1_distill")
    end = deepseek.tokenizer.eos_token
    for messages in (thoughtful, apart):
        documents = deepseek.run([{"messages": messages}])
        wanted = [f"Pairs.\n</think>\n\n4{end}", f"More.\n</think>\n\n6{end}"]
        require(deepseek.trained(documents) == wanted, "DeepSeek's reasoning is lost")
        ids, mask = documents[1]
        asked = deepseek.tokenizer.apply_chat_template(messages[:3], add_generation_prompt=True)
        require(ids[: mask.index(1)] == asked.input_ids, "the prompt is not that of generation")
    plain = deepseek.run([{"prompt": "2+2?", "answer": "4"}], "--chat")
    require(plain == [deepseek.completion(turns("2+2?", "4"))], "an answer with no thought differs")

    tagged = deepseek.trained(deepseek.run([{"messages": turns("a", "<b>c</b>")}]))
    require(tagged == [f"<b>c</b>{end}"], "an answer's first character is masked")

    llama = Bench(scratch, "llama3_1")
    llama.tokenizer.chat_template = (TEMPLATES / "llama3_1_v2.jinja").read_text()
    llama.tokenizer.save_pretrained(llama.folder)
    trained = llama.trained(llama.run([{"messages": turns("a", "b", "c", "d")}]))
    require(trained == ["b<|eot_id|>d<|eot_id|>"], "the next answer's header is trained")

    mistral = Bench(scratch, "mistral_7b_v0_3")
    documents = mistral.run([{"messages": CHATS[1]}])
    require(mistral.trained(documents) == [" cat</s>", " 犬, I think.</s>"], "Mistral's answers")
    for (ids, mask), count in zip(documents, (2, 4), strict=True):
        asked = mistral.tokenizer.apply_chat_template(CHATS[1][:count], add_generation_prompt=True)
        require(ids[: mask.index(1)] == asked.input_ids, "Mistral's system prompt is lost")


def as_sharegpt(messages):
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    return {
        "conversations": [{"from": speakers[m["role"]], "value": m["content"]} for m in messages]
    }


def as_alpaca(messages):
    system = [m["content"] for m in messages if m["role"] == "system"]
    *earlier, prompt, answer = [m["content"] for m in messages if m["role"] != "system"]
    instruction, _, given = prompt.partition("\n\n")
    history = [earlier[i : i + 2] for i in range(0, len(earlier), 2)]
    fields = {"instruction": instruction, "input": given, "output": answer}
    return {**fields, "system": "".join(system), "history": history}


def as_pair(messages):
    record = as_alpaca(messages)
    prompt = "\n\n".join(filter(None, [record.pop("instruction"), record.pop("input")]))
    return {"prompt": prompt, "completion": record.pop("output"), **record}


def as_parts(messages):
    return {
        "messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    }


def as_lists(messages):
    first = [m["role"] for m in messages].index("assistant")
    return {"prompt": messages[:first], "completion": messages[first:]}


def containers(scratch, records):
    """The records as datasets, pandas and json write them."""
    Dataset.from_list(records).to_parquet(scratch / "a.parquet")
    Dataset.from_list(records).to_json(scratch / "a.jsonl")
    pandas.DataFrame(records).to_csv(scratch / "a.csv")
    pandas.DataFrame(records).to_csv(scratch / "a.tsv", sep="\t", index=False)
    save(scratch / "a.json", json.dumps(records, indent=2, ensure_ascii=False))
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    packers["zst"] = lambda data: pyarrow.compress(data, "zstd", asbytes=True)
    for suffix, (ending, pack) in zip(
        ["jsonl", "json", "parquet", "csv"], packers.items(), strict=True
    ):
        yield save(scratch / f"a.{suffix}.{ending}", pack((scratch / f"a.{suffix}").read_bytes()))
    yield from (scratch / f"a.{suffix}" for suffix in ["parquet", "jsonl", "csv", "tsv", "json"])


def check_forms(bench):
    expected = bench.run([{"messages": messages} for messages in CHATS])
    require("[[4<|im_end|>]]" in bench.printed, f"no marked example in {bench.printed}")
    for form in (lambda m: {"messages": m}, as_sharegpt, as_alpaca, as_pair, as_parts, as_lists):
        for path in containers(bench.scratch, [form(messages) for messages in CHATS]):
            require(
                bench.run(path, "--chat") == expected, f"{form.__name__} differs in {path.name}"
            )

    spaced = save(
        bench.scratch / "spaced.csv", 'Prompt; Answer\r\n"Add.\r\n\r\n2, 2"; "4"\r\n;\r\n'
    )
    require(bench.run(spaced, "--chat") == expected[:1], "a table typed by hand differs")
    silent = [{**m, "weight": 0} if i == 1 else m for i, m in enumerate(CHATS[2][:4])]
    require(
        bench.run([{"messages": silent}]) == [bench.completion(CHATS[2][:4])], "weight 0 counts"
    )
    records = [{"messages": turns("a", "b", "c"), "id": 7}, {"messages": turns("a")}]
    require(bench.trained(bench.run(records)) == ["b<|im_end|>"], "an unanswered turn is trained")
    for said in ('"id" (1 times)', "1 conversations lose", "1 conversations are left out"):
        require(said in bench.printed, f"{said} is missing from {bench.printed}")
    both = {"text": "whole", "prompt": "a", "answer": "b"}
    ids = make(
        bench.folder,
        bench.scratch,
        save(bench.scratch / "t.jsonl", json.dumps(both)),
        "--text-key",
        "text",
    )
    require(bench.tokenizer.decode(ids[0]) == "whole<|im_end|>", "--text-key is ignored")


def check_tool_forms(bench):
    expected = bench.run([WITH_TOOL])
    question, _, result, answer = WITH_TOOL["messages"]
    quoted = {"id": "1", "function": {**CALL, "arguments": json.dumps(CALL["arguments"])}}
    call = {"role": "assistant", "content": None, "tool_calls": [quoted]}
    openai = {**WITH_TOOL, "messages": [question, call, {**result, "tool_call_id": "1"}, answer]}
    values = [
        question["content"],
        json.dumps({"name": "weather", "parameters": CALL["arguments"]}),
        result["content"],
        answer["content"],
    ]
    speakers = ["human", "function_call", "observation", "gpt"]
    said = [{"from": s, "value": v} for s, v in zip(speakers, values, strict=True)]
    for record in (WITH_TOOL, openai, {"conversations": said, "tools": json.dumps([TOOL])}):
        for path in containers(bench.scratch, [record]):
            require(bench.run(path) == expected, f"tool calls differ in {path.name}: {record}")


def check_preferences(bench):
    chosen, rejected = CHATS[1], [*CHATS[1][:-1], {"role": "assistant", "content": "Woof."}]
    whole = {"chosen": chosen, "rejected": rejected}
    for record in [
        whole,
        extract_prompt(whole),
        {**whole, "prompt": chosen[1]["content"], "messages": chosen},
        {
            **as_sharegpt(chosen[:-1]),
            "chosen": {"from": "gpt", "value": "犬, I think."},
            "rejected": {"from": "gpt", "value": "Woof."},
        },
        {"prompt": chosen[:-1], "chosen": "犬, I think.", "rejected": "Woof."},
    ]:
        require(bench.run([record]) == [bench.completion(chosen)], f"chosen differs: {record}")
        require(bench.stored("out.rejected") == [bench.completion(rejected)], "rejected differs")
    texts = {"chosen": "The sky is blue.", "rejected": "The sky is green."}
    trained = bench.trained(bench.run([texts]))
    require(trained == [extract_prompt(texts)["chosen"] + "<|im_end|>"], "the shared start counts")
    bench.run([{"messages": chosen}])
    require(not list(bench.scratch.glob("out.rejected.*")), "old rejected answers are left")
    bench.refuses("in.jsonl:2: chosen and rejected pairs cannot", [{"messages": chosen}, whole])
    bench.refuses('no "rejected"', [{"prompt": "a", "chosen": "b"}])


def check_fields_that_repeat_others(bench):
    expected = bench.run([{"messages": CHATS[0]}])
    alpaca = as_alpaca(CHATS[0])
    for record in [
        {"prompt": "Add.\n2, 2", "completion": CHATS[0]},
        {"prompt": "Add.\n\n2, 2", "answer": "4", "instruction": "Add.", "input": "2, 2"},
        {**alpaca, "text": "### Instruction:\nAdd.\n### Response:\n4"},
        {"input": "Add.\n\n2, 2", "chosen": "4", "rejected": "5"},
        {"messages": CHATS[0], "chat_template_kwargs": {"tools": None}},
    ]:
        require(bench.run([record], "--chat") == expected, f"a field is doubled in {record}")
    Dataset.from_list([{"messages": CHATS[0]}]).to_csv(bench.scratch / "numpy.csv")
    require(bench.run(bench.scratch / "numpy.csv") == expected, "datasets' CSV differs")
    bench.refuses("--ignore prompt", [{**alpaca, "prompt": "### Add. 2, 2 ### 4"}])
    bench.refuses(
        "--ignore text", [{"text": "A passage.", "question": "Why?", "answer": "So."}], "--chat"
    )
    bench.refuses(
        "--ignore response", [{"messages": turns("a", "b", "yes or no"), "response": "yes"}]
    )
    bench.refuses(
        "the same prompt",
        [{"chosen": turns("a", "b", system="s"), "rejected": turns("c", "d", system="s")}],
    )
    named = turns("How is the weather?", "I will look at the weather.")
    bench.refuses('leaves out "tools"', [{"messages": named, "tools": [TOOL]}])
    bench.refuses("the tool calls", [{"messages": [named[0], {**named[1], "tool_calls": [CALL]}]}])
    about = save(
        bench.scratch / "about.jsonl", '{"text": "whole", "question": "a", "answer": true}'
    )
    [ids] = make(bench.folder, bench.scratch, about)
    require(bench.tokenizer.decode(ids) == "whole<|im_end|>", "a question displaces its text")


def check_refusals(bench):
    chat, scratch = {"messages": CHATS[0]}, bench.scratch
    picture = {"role": "user", "content": [{"type": "image"}]}
    thought = [CHATS[0][0], {**CHATS[0][1], "reasoning_content": "Pairs."}]
    for cause, record in [
        ('leaves out "tools"', WITH_TOOL),
        ("leaves out the tool calls of message 2", {"messages": WITH_TOOL["messages"]}),
        ("leaves out the reasoning of message 2", {"messages": thought}),
        ("--ignore context", {**chat, "context": "Something else."}),
        ("the role 'alice'", {"messages": [{"role": "Alice", "content": "Hello"}]}),
        ('no "content"', {"messages": [{"role": "user", "text": "Hello"}]}),
        ('no "content"', {"messages": [{"role": "user", "content": None}]}),
        ("type 'image'", {"messages": [picture]}),
        ("at most 2048 messages", {"messages": CHATS[0] * 1025}),
        ("has no text, or no answer", {"messages": []}),
    ]:
        bench.refuses(cause, [record])
    expected = bench.run([chat])
    require(
        bench.run([{"messages": thought}], "--ignore", "reasoning_content") == expected, "--ignore"
    )
    for cause, name, content in [
        ("b.json:3: Expecting value", "b.json", '[\n{"text": "a"},\n}'),
        ('"text" is there twice', "b.jsonl", '{"text": "a", "text": "b"}'),
        ("recursion", "b.json", "[" * 100_000),
        ("b.csv:3: 3 cells", "b.csv", "prompt,answer\na,b\na,b,c\n"),
        ("b.csv:2: unexpected end", "b.csv", 'prompt,answer\na,"b\nc,d\n'),
        ("is damaged", "b.jsonl.gz", gzip.compress(json.dumps(chat).encode())[:-9]),
        ("is damaged", "b.jsonl.zst", pyarrow.compress(b"\n" * 999, "zstd", asbytes=True)[:-2]),
        ("Parquet", "b.parquet", "prompt,answer\n"),
    ]:
        bench.refuses(cause, save(scratch / name, content))


def main():
    with tempfile.TemporaryDirectory() as folder:
        scratch, chats = Path(folder), [{"messages": messages} for messages in CHATS]
        for template in ("smollm2", "llama3", "gemma3", "phi3"):
            check_assistant_masks(Bench(scratch, template), chats)
        for template in ("qwen2_5", "llama3_1"):
            check_assistant_masks(Bench(scratch, template), [*chats, WITH_TOOL])
        check_rewriting_templates(scratch)
        print("make_tokens.py gives the ids and masks of transformers and TRL")
        check_tool_forms(Bench(scratch, "qwen2_5"))
        smol = Bench(scratch, "smollm2")
        check_forms(smol)
        check_preferences(smol)
        check_fields_that_repeat_others(smol)
        check_refusals(smol)
        print("Every form of the same conversations gives the same token file")


if __name__ == "__main__":
    main()
