"""Damaged files give a result or an Error, and never an allocation that their size does not justify."""

import json
import random
import struct
import tracemalloc
from dataclasses import replace

import pytest
from support import checkpoints

import ane_train
from ane_train import Error, Model, formats
from ane_train.model import PRESETS, RopeScaling

MEMORY_CAP = 32 << 20
EXTREMES = (0, 1, -1, 2, 3, 1000, 65536, 2**24, 2**31 - 1, -(2**31))
JSON_VALUES = (None, True, 0, -1, 3, 10**30, 1.5, 1e999, "", "x", "\0", [], [[]], [None], {}, {"a": {}})
ROUNDS = [150, pytest.param(1500, marks=pytest.mark.slow)]


def damaged_bytes(content, chance):
    changed = bytearray(content)
    for _ in range(chance.choice((1, 1, 3))):
        place = chance.randrange(min(len(changed), chance.choice((48, 100, 1000, len(changed)))))
        match chance.randrange(4):
            case 0:
                changed[place] = chance.randrange(256)
            case 1:
                changed[place & ~3 : (place & ~3) + 4] = struct.pack("<i", chance.choice(EXTREMES))
            case 2:
                del changed[place + 1 :]
            case 3:
                changed[place:place] = chance.randbytes(chance.randrange(1, 9))
    return bytes(changed)


def damaged_json(content, chance):
    root = node = json.loads(content)
    key = chance.choice(list(node))
    while node[key] and isinstance(node[key], dict | list) and chance.random() < 0.7:
        node = node[key]
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
    node[key] = chance.choice(JSON_VALUES)
    if chance.random() < 0.1:
        del node[key]
    return json.dumps(root).encode()


def fuzz(path, read, damage, rounds):
    read()
    content, chance, refused = path.read_bytes(), random.Random(0), 0
    tracemalloc.start()
    try:
        for _ in range(rounds):
            path.write_bytes(damage(content, chance))
            try:
                read()
            except Error as error:
                assert not isinstance(error.__cause__, MemoryError)
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < MEMORY_CAP
    finally:
        tracemalloc.stop()
    assert refused > rounds / 10


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("kind", [0, 1, 2, "maderix"])
def test_checkpoints(kind, rounds, tmp_path):
    weights, path = checkpoints.random_weights(), tmp_path / "checkpoint.bin"
    content = (
        checkpoints.maderix_file(weights) if kind == "maderix" else checkpoints.llama2c_file(weights, kind)[0]
    )
    path.write_bytes(content)
    fuzz(path, lambda: ane_train.load(path), damaged_bytes, rounds)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.bin", "tokenizer.json"])
def test_tokenizers(name, rounds, tmp_path):
    model = checkpoints.train_sentencepiece(vocab_size=400)
    (tmp_path / "tokenizer.model").write_bytes(model)
    (tmp_path / "tokenizer.bin").write_bytes(checkpoints.tokenizer_bin(model))
    (tmp_path / "tokenizer.json").write_bytes(formats.read_tokenizer(tmp_path)["tokenizer.json"])
    damage = damaged_json if name.endswith(".json") else damaged_bytes
    fuzz(tmp_path / name, lambda: formats.read_tokenizer(tmp_path / name), damage, rounds)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize(
    ("format", "name", "damage"),
    [
        ("peft", "base/config.json", damaged_json),
        ("peft", "base/config.json", damaged_bytes),
        ("peft", "base/model.safetensors", damaged_bytes),
        ("peft", "adapter_config.json", damaged_json),
        ("peft", "adapter_model.safetensors", damaged_bytes),
        ("mlx", "adapter_config.json", damaged_json),
    ],
)
def test_folders(format, name, damage, rounds, tmp_path):
    scaling = RopeScaling("llama3", 8.0)
    model = Model.random(replace(PRESETS["tiny"], num_hidden_layers=1, hidden_size=8, rope_scaling=scaling))
    model.add_adapter(2, targets=["q_proj"])
    formats.export(model, tmp_path, format)
    fuzz(tmp_path / name, lambda: ane_train.load(tmp_path), damage, rounds)
