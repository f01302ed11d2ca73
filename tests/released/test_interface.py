"""Programs that were written against a release keep working.

interface.json lists what has been released. Running this file writes it anew, for the next release.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import ane_train
from ane_train.cli.main import COMMANDS

RECORD = Path(__file__).with_name("interface.json")
RELEASED = json.loads(RECORD.read_text()) if RECORD.exists() else {"calls": {}, "members": {}, "flags": {}}
PATHS = [
    *(f"ane_train:{name}" for name in ane_train.__all__),
    *(f"ane_train.data:{name}" for name in ("Tokenizer", "open_dataset")),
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
            "generator": generator,
            "dataset": dataset,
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
    parser = argparse.ArgumentParser()
    importlib.import_module(f"ane_train.cli.{command}").add_arguments(parser)
    return {flag: list(action.choices or ()) for action in parser._actions for flag in action.option_strings}


def assert_takes_the_same_calls(now, then):
    positional = [parameter[0] for parameter in then if "POSITIONAL_O" in parameter[1]]
    assert [name for name, kind, _ in now if "POSITIONAL_O" in kind][: len(positional)] == positional
    defaults = {name: default for name, _, default in now}
    for name, kind, default in then:
        if kind.startswith("VAR"):
            assert kind in [each[1] for each in now]
        else:
            assert name in defaults and default in (None, defaults[name]), name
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
        assert set(choices) <= set(now[flag])


def test_the_options_keep_their_defaults(objects):
    now = type(objects["trainer.options"])().to_json()
    assert {name: now[name] for name in RELEASED["defaults"]} == RELEASED["defaults"]


def test_the_presets_keep_their_shapes():
    for name, fields in RELEASED["presets"].items():
        assert {field: getattr(ane_train.model.PRESETS[name], field) for field in fields} == fields


if __name__ == "__main__":
    found = given_objects()
    classes = {path: thing for path in PATHS if inspect.isclass(thing := pkgutil.resolve_name(path))}
    kept = {path: thing for path, thing in classes.items() if path.endswith(("Callback", "Engine", "Meter"))}
    record = {
        "calls": {path: parameters_of(pkgutil.resolve_name(path)) for path in PATHS},
        "members": {name: members_of(thing) for name, thing in (found | kept).items()},
        "flags": {command: flags_of(command) for command in COMMANDS},
        "defaults": type(found["trainer.options"])().to_json(),
        "presets": {name: dataclasses.asdict(each) for name, each in ane_train.model.PRESETS.items()},
    }
    parts = (
        f' "{part}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items())
        + "\n }"
        for part, rows in record.items()
    )
    RECORD.write_text("{\n" + ",\n".join(parts) + "\n}\n")
