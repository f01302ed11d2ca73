"""Each earlier version of the data rules gives the batches that its release gave, so that runs resume."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from ane_train import Error
from ane_train.data import RULES_VERSION, Tokenizer, open_dataset

# What `observed` gave: for version 1 with commit 851645f, and for version 2 with afa2c95.
RECORDED = json.loads(Path(__file__).with_name("earlier_rules.json").read_text())
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role + '\n' + m.reasoning_content | default('') + m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}</s>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant{{ '\n' }}{% endif %}"
)


def tokenizer(template):
    """Written out, not trained, so that no library's version has a say. A line break fuses with a space."""
    pieces = ["<s>", "</s>", "\n", *map(chr, range(32, 127)), "\n "]
    model = {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(pieces)}, "merges": [["\n", " "]]}
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    specials = {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}
    processor = {"type": "TemplateProcessing", "single": start, "pair": start, "special_tokens": specials}
    files = {
        "tokenizer.json": {"version": "1.0", "model": model, "post_processor": processor},
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template},
    }
    return Tokenizer({name: json.dumps(content).encode() for name, content in files.items()})


def lines(*records):
    return "".join(
        json.dumps(record).replace("#", str(n % 7)) + "\n" for n in range(12) for record in records
    )


def story(name):
    return "<s>" + " ".join(f"{name} {n * n}" for n in range(60)) + "</s>"


ASKED = {"role": "user", "content": "q#"}
CALL = [{"function": {"name": "w", "arguments": '{"days": #}'}}]
RECORDS = lines(
    {"prompt": "<s>p#", "completion": "  indented</s>", "label": False, "system": "s"},
    {"prompt": "p#", "completion": ""},
    {"text": "t#" * 70 + "</s>\n", "completion": "lost", "instruction": "i", "output": "o", "data": [{}]},
)
CHATS = lines(
    {"messages": [ASKED, {"role": "assistant", "content": " a", "thinking": "t"}] * 2},
    {"messages": [ASKED, {"role": "assistant", "content": "", "function_call": {"name": "w"}}]},
    {"messages": [ASKED, {"role": "assistant", "content": "a"}, ASKED], "completion": "lost"},
    {"prompt": [ASKED], "completion": [{"role": "assistant", "tool_calls": CALL}]},
)
NOVELS = ["The Night Train.txt", "A Valid Excuse.txt", "other.txt"]
JUNK = ["a.txt", "a.txt~", "e.svg", "desktop.ini", "license.plates.txt", "training.txt", "validation.txt"]
# The files, the sources (the whole folder if none), the template and further options.
CASES = {
    "text": ({"a.txt": story("a")}, [], None, {}),
    "copies": ({"a.txt": story("a"), "b.txt": story("a")}, ["a.txt", "b.txt", "a.txt"], None, {}),
    "csv": ({"qa.csv": "prompt,completion\n" + '"2+2?","4"\n' * 40}, [], None, {}),
    "novels": ({name: story(name) for name in NOVELS}, [], None, {}),
    "novels by name": ({name: story(name) for name in NOVELS}, NOVELS, None, {}),
    "junk": ({name: story(name) for name in JUNK} | {"t.parquet": "PAR1\x15"}, [], None, {}),
    "script": ({"train.py": story("t"), "book.txt": story("b")}, [], None, {}),
    "tokens": ({"a.bin": "".join(chr(n * n % 97) + "\0" for n in range(900))}, [], None, {}),
    "completions": ({"a.jsonl": RECORDS}, [], None, {}),
    "templated": ({"a.jsonl": RECORDS, "b.jsonl": CHATS}, [], TEMPLATE, {}),
    "unmasked": ({"a.jsonl": RECORDS + CHATS}, [], TEMPLATE, {"mask_prompt": False}),
    "no marker": ({"a.jsonl": CHATS}, [], TEMPLATE.replace("</s>", "").replace("<s>", ""), {}),
    "splits": ({"train.jsonl": CHATS, "val.jsonl": CHATS, "dev.jsonl": RECORDS}, [], TEMPLATE, {}),
    "test by name": ({"train.json": CHATS, "test.json": RECORDS}, ["test.json", "train.json"], TEMPLATE, {}),
    "evaluation": ({"a.jsonl": RECORDS}, [], TEMPLATE, {"training": False}),
    "long text": ({"a.txt": story("a") * 30, "b.txt": story("b")}, [], None, {}),
    "label 0": ({"a.jsonl": RECORDS.replace("false", "0")}, [], None, {}),
    "packed": ({"a.jsonl": RECORDS.replace("false", "true") + CHATS}, [], TEMPLATE, {"pack": True}),
    "pairs": ({"a.jsonl": lines({"prompt": "p#", "chosen": "a#", "rejected": "b"})}, [], TEMPLATE, {}),
}


def observed(case, folder, **rules):
    files, sources, template, options = CASES[case]
    for name, content in files.items():
        (folder / name).write_text(content)
    sources = [folder / name for name in sources] or [folder]
    data = open_dataset(
        sources, tokenizer=tokenizer(template), vocab_size=100, seq_len=60, seed=5, **options, **rules
    )
    digest = hashlib.sha256()
    for batch in [data.train_batch(0, 3 * data.rows_per_epoch), *data.validation_batches(2, 9)]:
        digest.update(batch.tokens.tobytes() + np.asarray(batch.mask, bool).tobytes())
    return [data.fingerprint, digest.hexdigest()[:16], data.rows_per_epoch, data.validation_rows]


@pytest.mark.parametrize(
    ("rules", "case"), [(int(rules), case) for rules in RECORDED for case in RECORDED[rules]]
)
def test_an_earlier_version_gives_the_recorded_batches_and_fingerprint(rules, case, tmp_path):
    recorded = RECORDED[str(rules)][case]
    assert observed(case, tmp_path)[0] != recorded[0]  # The cache must tell the versions apart.
    assert observed(case, tmp_path, rules=rules) == recorded


def test_rules_from_a_later_release_are_refused(tmp_path):
    with pytest.raises(Error, match=f"up to version {RULES_VERSION}, not version 99; upgrade"):
        observed("text", tmp_path, rules=99)
