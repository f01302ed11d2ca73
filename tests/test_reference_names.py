"""Every Python name that docs/reference/ shows exists, and takes the keywords that it is shown with."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import runs
from support.text_data import conversation, make_tokenizer

import ane_train
import ane_train.parallel.mpi
from ane_train.data import open_dataset

PAGES = sorted((Path(__file__).parents[1] / "docs" / "reference").glob("*.md"))
NOT_PYTHON = {"ane_train.base"}  # A key in a tensor file's metadata.
# The object whose members a section's table lists. A name in the table may also begin with one of `objects`.
SECTIONS = {
    "Trainer": "trainer",
    "Model": "model",
    "Callback": "callback",
    "Generator": "generator",
    "Ops": "g",
    "open_dataset": "data",
}
# The rows whose description lists the members of another object.
DESCRIBED = {
    "trainer.last": "trainer.last",
    "trainer.counters": "trainer.counters",
    "trainer.state": "state",
    "callback.on_start": "run",
    "data.lengths": "data.lengths",
    "data.exchanges": "exchange",
}
NOT_MEMBERS = ("run", "seq_len")  # Other words in those descriptions.
NAME = r"`\.?([A-Za-z_][\w.]*)(\([^`]*\))?`"


@pytest.fixture(scope="module")
def objects():
    """One of each thing that the pages speak of, under the name that they give it."""

    class Recorder(ane_train.Callback):
        def on_start(self, run):
            self.run = run

    tokenizer, model, recorder = make_tokenizer(), ane_train.load("tiny"), Recorder()
    model.tokenizer_files = dict(tokenizer.files)
    chats = [{"messages": conversation(f"{n}?", f"{n}!")} for n in range(10)]
    data = open_dataset(chats, tokenizer=tokenizer, vocab_size=model.config.vocab_size, seq_len=64, seed=1)
    graph = ane_train.Graph()
    graph.output("y", graph.relu(graph.input("x", (1, 32, 1, 32))))
    program = ane_train.compile(ane_train.build(graph))
    with runs.make_trainer(model, steps=1, seq_len=64, accum=1, warmup=0) as trainer:
        trainer.fit(chats, callbacks=[recorder])
        yield SimpleNamespace(
            ane_train=ane_train,
            **{name: getattr(ane_train, name) for name in ane_train.__all__},
            model=model,
            trainer=trainer,
            state=trainer.state(),
            callback=ane_train.Callback(),
            run=recorder.run,
            generator=ane_train.Generator(model, device="emulator"),
            data=data,
            batch=data.train_batch(first_row=0, rows=1),
            exchange=next(data.exchanges()),
            g=graph,
            program=program,
        )
    program.close()


def names_in_text(page, roots):
    """Gives (dotted name, arguments) for what code and sentences take from the package or call."""
    yield from re.findall(r"\b(ane_train(?:\.\w+)+)(\([^()]*\))?", page)
    for module, names in re.findall(r"(?m)^from (ane_train\S*) import (.*)", page):
        yield from ((f"{module}.{name}", "") for name in names.split(", "))
    for module, sentence in re.findall(r"(?s)`(ane_train[\w.]*)` has (.*?)\.\s", page):
        yield from ((f"{module}.{name}", arguments) for name, arguments in re.findall(NAME, sentence))
    for name, arguments in re.findall(NAME, page):
        if arguments and name.partition(".")[0] in roots:
            yield name, arguments


def names_in_tables(page, roots):
    """Gives (dotted name, arguments) for each entry in a table of names, members or methods."""
    for heading, section in re.findall(r"(?ms)^#+ ([^\n]*)(.*?)(?=^#+ |\Z)", page):
        for table in re.findall(r"(?m)(?:^\|.*\n)+", section):
            header, _, *rows = ([cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines())
            for column, title in enumerate(header):
                if module := re.fullmatch(r"Name in `(.*)`", title):
                    yield from names_in_column(rows, column, module[1], roots)
                elif title in ("Member", "Method", "Methods"):
                    assert heading in SECTIONS, f"say in SECTIONS whose members {heading!r} lists"
                    yield from names_in_column(rows, column, SECTIONS[heading], roots)


def names_in_column(rows, column, owner, roots):
    for row in rows:
        for name, arguments in re.findall(NAME, re.sub(r"with an `\w+`", "", row[column])):
            if "." not in name or name.partition(".")[0] not in roots:
                name = f"{owner}.{name}"
            yield name, arguments
            if name in DESCRIBED:
                members = [each for each in re.findall(NAME, row[column + 1]) if each[0] not in NOT_MEMBERS]
                yield from ((f"{DESCRIBED[name]}.{member}", arguments) for member, arguments in members)


def exists(name, arguments, objects):
    found = objects
    for part in name.split("."):
        if not hasattr(found, part):
            return False
        found = getattr(found, part)
    keywords = re.findall(r"(\w+)=", arguments)
    if not keywords:
        return True
    parameters = inspect.signature(found).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return takes_any or all(keyword in parameters for keyword in keywords)


def missing_names(page, objects):
    shown = {*names_in_text(page, vars(objects)), *names_in_tables(page, vars(objects))}
    return {
        name for name, arguments in shown if name not in NOT_PYTHON and not exists(name, arguments, objects)
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_names_on_a_page_exist(page, objects):
    assert missing_names(page.read_text(encoding="utf-8"), objects) == set()


@pytest.mark.parametrize(
    ("shown", "wrong", "missing"),
    [
        ("`DeviceError` |", "`Gone` |", "ane_train.Gone"),
        ("`read_tokenizer`", "`gone`", "ane_train.formats.gone"),
        ("import PRESETS", "import GONE", "ane_train.model.GONE"),
        ("ane_train.data.Batch", "ane_train.data.Gone", "ane_train.data.Gone"),
        ("`restore(state)`", "`gone(state)`", "trainer.gone"),
        ("`weight_bytes`", "`gone`", "trainer.counters.gone"),
        ("adapter=True", "gone=True", "trainer.logprobs"),
        ("`revision` | Add", "`gone` | Add", "model.gone"),
        ("`on_end(", "`gone(", "callback.gone"),
        ("`tokens_many`", "`gone`", "generator.gone"),
        ("`reduce_max`", "`gone`", "g.gone"),
        ("`batch.targets`", "`batch.gone`", "batch.gone"),
        ("`program.evaluate(", "`program.gone(", "program.gone"),
    ],
)
def test_a_wrong_name_is_found_wherever_it_stands(shown, wrong, missing, objects):
    pages = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert missing in missing_names(pages.replace(shown, wrong), objects)
