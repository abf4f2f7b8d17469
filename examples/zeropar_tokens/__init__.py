"""The steps of make_tokens.py: files give records, records give examples, a chat template makes
them text, a tokenizer makes that ids, and the ids are stored as Megatron's token files."""


class InputError(Exception):
    """What the user can correct. It is printed without a traceback."""
