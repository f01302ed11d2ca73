"""Programs that were written against a release keep working.

interface.json lists what has been released. Running this file adds what is new to it, for the next release:
commands, flags and defaults, and the members and parameters that the manual or the examples name.
Read the difference, and take out a member that only shares its name with one of theirs.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

import ane_train
from ane_train.cli.generate import REQUEST, REQUEST_FIELDS
from ane_train.cli.main import COMMANDS
from ane_train.options import FIELDS

RECORD = Path(__file__).with_name("interface.json")
RELEASED = json.loads(RECORD.read_text())
MANUAL = ["README.md", "docs/guide/*.md", "docs/reference/*.md", "examples/*.py"]
QUESTIONS = [{"prompt": f"What is {n} and {n}?", "completion": f"It is {n + n}."} for n in range(400)]
FINETUNE_GIVEN = {"seq_len": 64, "batch_size": 1, "eval_batches": 0, "device": "emulator"}
PATHS = [
    *(f"ane_train:{name}" for name in ane_train.__all__),
    *(f"ane_train.data:{name}" for name in ("Batch", "Tokenizer", "open_dataset")),
    *(f"ane_train.formats:{name}" for name in ("export", "read_adapter", "read_tokenizer")),
    *(f"ane_train.device.ane:{name}" for name in ("NeuralEngine", "framework_report", "unavailable_reason")),
    "ane_train.device.power:PowerMeter",
    "ane_train.parallel.mpi:launched_ranks",
    "ane_train.mil:estimate",
]


class Listener(ane_train.Callback):
    def on_start(self, run):
        self.run = run


def given_objects():
    """One of each kind of object that the released calls give."""
    from ane_train.data import open_dataset
    from ane_train.model import PRESETS
    from ane_train.parallel.mpi import launched_ranks

    config = dataclasses.replace(PRESETS["tiny"], num_hidden_layers=1, vocab_size=320)
    model, listener, text = ane_train.Model.random(config), Listener(), str(Path(__file__))
    graph = ane_train.Graph()
    graph.output("y", value := graph.exp(graph.input("x", (1, 32, 1, 32))))
    program = ane_train.compile(source := ane_train.build(graph))
    with ane_train.Trainer(model, steps=1, seq_len=32, lora_rank=2, device="emulator") as trainer:
        history = trainer.fit(text, callbacks=[listener], eval_batches=0)
        state = trainer.state()
    dataset = open_dataset([text], tokenizer=None, vocab_size=320, seq_len=32, seed=0)
    examples = open_dataset(QUESTIONS, tokenizer=dataset.tokenizer, vocab_size=320, seq_len=64, seed=0)
    tuned, tuning = ane_train.Model.random(config), Listener()
    tuned.pretrained, tuned.tokenizer_files = True, model.tokenizer_files
    tuning.should_stop = True
    ane_train.finetune(tuned, QUESTIONS, callbacks=[tuning], quiet=True, **FINETUNE_GIVEN)
    with launched_ranks() as ranks, ane_train.Generator(model, device="emulator") as generator:
        return {
            "model": model,
            "model.config": config,
            "model.adapter": model.adapter,
            "model.trainable()": model.trainable(),
            "trainer": trainer,
            "trainer.options": trainer.options,
            "trainer.counters": trainer.counters,
            "trainer.last": trainer.last,
            "trainer.device": trainer.device,
            "trainer.state()": state,
            "history": history,
            "run": listener.run,
            "finetune's run": tuning.run,
            "generator": generator,
            "dataset": dataset,
            "dataset.lengths": examples.lengths,
            "exchange": next(examples.exchanges()),
            "batch": dataset.train_batch(0, 1),
            "tokenizer": dataset.tokenizer,
            "ranks": ranks,
            "graph": graph,
            "value": value,
            "source": source,
            "program": program,
            "cost": ane_train.mil.estimate(program.module.functions["main"], program.device.chip),
        }


def parameters_of(function):
    """[name, kind, default], where a default that is no plain value counts only as being there."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a class that Python itself defines the call of
        return []
    plain = type(None) | bool | int | float | str
    return [
        [
            p.name,
            p.kind.name,
            None if p.default is p.empty else repr(p.default) * isinstance(p.default, plain),
        ]
        for p in parameters
    ]


def members_of(thing):
    names = [name for name in dir(thing) if not name.startswith("_")]
    methods = [name for name in names if inspect.isfunction(inspect.getattr_static(thing, name))]
    return {name: parameters_of(getattr(thing, name)) if name in methods else None for name in names}


def flags_of(command):
    """The choices and the default of each flag, and of each argument that goes by its place."""
    parser, flags = argparse.ArgumentParser(), {}
    importlib.import_module(f"ane_train.cli.{command}").add_arguments(parser)
    fields = FIELDS | {REQUEST + name: field for name, field in REQUEST_FIELDS.items()}
    for action in parser._actions:
        choices, default = action.choices or (), action.default
        if default is argparse.SUPPRESS and (field := fields.get(action.dest)):
            choices, default = field.metadata["kind"].choices, field.default
        for flag in action.option_strings or [f"argument {len([f for f in flags if f[0] != '-']) + 1}"]:
            flags[flag] = {"choices": list(choices), "default": default}
    return json.loads(json.dumps(flags))


def assert_takes_the_same_calls(now, then):
    positional = [parameter[0] for parameter in then if "POSITIONAL_O" in parameter[1]]
    assert [name for name, kind, _ in now if "POSITIONAL_O" in kind][: len(positional)] == positional
    defaults = {name: default for name, _, default in now}
    for name, kind, default in then:
        if kind.startswith("VAR"):
            assert kind in [each[1] for each in now]
        else:
            assert name in defaults and default in (None, "", defaults[name]), name
    required = {name for name, kind, default in now if default is None and not kind.startswith("VAR")}
    assert required <= {name for name, _, default in then if default is None}


@pytest.fixture(scope="module")
def objects():
    return given_objects()


@pytest.mark.parametrize("path", RELEASED["calls"])
def test_a_released_name_takes_the_same_calls(path):
    assert_takes_the_same_calls(parameters_of(pkgutil.resolve_name(path)), RELEASED["calls"][path])


@pytest.mark.parametrize("name", RELEASED["members"])
def test_a_released_object_keeps_its_members(objects, name):
    now = members_of(objects[name] if name in objects else pkgutil.resolve_name(name))
    for member, parameters in RELEASED["members"][name].items():
        assert member in now
        if parameters is not None:
            assert_takes_the_same_calls(now[member], parameters)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_released_command_keeps_its_flags(command):
    now = flags_of(command)
    for flag, choices in RELEASED["flags"][command].items():
        assert set(choices) <= set(now[flag]["choices"])
    for flag, default in RELEASED["defaults of flags"].get(command, {}).items():
        assert now[flag]["default"] == default, flag


def test_the_options_keep_their_defaults(objects):
    now = type(objects["trainer.options"])().to_json()
    assert {name: now[name] for name in RELEASED["defaults"]} == RELEASED["defaults"]


def test_finetune_keeps_its_defaults(objects):
    now = objects["finetune's run"].options.to_json()
    assert {name: now[name] for name in RELEASED["defaults of finetune"]} == RELEASED["defaults of finetune"]


def test_the_presets_keep_their_shapes():
    for name, fields in RELEASED["presets"].items():
        assert {field: getattr(ane_train.model.PRESETS[name], field) for field in fields} == fields


def extended_record():
    root = Path(__file__).parents[2]
    manual = "".join(path.read_text() for pattern in MANUAL for path in root.glob(pattern))
    named = set(re.findall(r"(?:[.`(]|, )([a-z_]+)(?=[`(=,)\[.])", manual))
    record, found = json.loads(RECORD.read_text()), given_objects()

    def promised(now, then):
        known = named | {parameter[0] for parameter in then or ()}
        return now and [each for each in now if each[0] in known or each[2] is None]

    for path in PATHS:
        now = parameters_of(thing := pkgutil.resolve_name(path))
        record["calls"][path] = promised(now, record["calls"].get(path))
        found |= {path: thing} if path.endswith(("Callback", "Engine", "Meter")) else {}
    tuning = found.pop("finetune's run").options.to_json()
    for name, thing in found.items():
        then = record["members"].setdefault(name, {})
        for member, now in members_of(thing).items():
            if member in then or member in named:
                then[member] = promised(now, then.get(member))
    for command in COMMANDS:
        flags = flags_of(command)
        record["flags"][command] = {flag: each["choices"] for flag, each in flags.items()}
        if command not in ("train", "finetune"):  # theirs are the options' own, below
            defaults = {flag: each["default"] for flag, each in flags.items()}
            record["defaults of flags"][command] = {
                flag: default for flag, default in defaults.items() if default != argparse.SUPPRESS
            }
    record["defaults"] = type(found["trainer.options"])().to_json()
    unpromised = {"model", "data", "steps", *FINETUNE_GIVEN}
    record["defaults of finetune"] = {name: tuning[name] for name in tuning if name not in unpromised}
    for name, config in ane_train.model.PRESETS.items():
        record["presets"].setdefault(
            name, {field: getattr(config, field) for field in record["presets"]["tiny"]}
        )
    return record


if __name__ == "__main__":
    parts = (
        f' "{part}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items())
        + "\n }"
        for part, rows in extended_record().items()
    )
    RECORD.write_text("{\n" + ",\n".join(parts) + "\n}\n")
