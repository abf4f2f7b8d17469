#!/usr/bin/env bash
# Uses the four installed programs from PATH, in the current folder. A stand-in for transformers
# makes each byte a token, so that nothing has to be downloaded.
set -euo pipefail
unset ZEROPAR_TRAIN
zeropar-train --backend cpu --mesh dp=2 --zero 3 --steps 20 --lr 2e-3 --metrics steps --export model
python3 -c 'import json
losses = [json.loads(line)["loss"] for line in open("steps")]
assert losses[-1] < 0.8 * losses[0], losses'
zeropar-plan --model llama-tiny --mesh dp=2 --json | python3 -m json.tool >/dev/null

mkdir stand_ins
echo 'class TemplateError(Exception): pass' >stand_ins/jinja2.py
echo 'from unittest.mock import MagicMock as tqdm' >stand_ins/tqdm.py
cat >stand_ins/transformers.py <<'PYTHON'
from types import SimpleNamespace

class AutoTokenizer:
    all_special_tokens, eos_token, eos_token_id, chat_template = ["\0"], "\0", 0, None
    from_pretrained = classmethod(lambda cls, name: cls())
    def get_vocab(self): return {chr(byte): byte for byte in range(256)}
    def get_added_vocab(self): return {}
    def encode(self, text): return list(text.encode())
    def decode(self, ids, **options): return "x" * len(ids)
    def __call__(self, texts, **options): return SimpleNamespace(input_ids=list(map(self.encode, texts)))
PYTHON
export PYTHONPATH=stand_ins
printf abc >text.txt
zeropar-tokens --tokenizer model --output tokens text.txt
[[ $(od -An -tu2 tokens.bin | xargs) == "97 98 99 0" ]]
[[ $(zeropar-chat --model model --prompt the --max-new-tokens 5 -- --backend cpu) == xxxxx ]]
