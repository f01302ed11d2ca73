"""What Python's users get: typed keywords, their names in errors, and plots in a notebook."""

import base64
import io
import logging
import typing

import nbclient
import nbformat
import pytest
from PIL import Image
from support import runs, toolchain, tuning_jobs
from support.text_data import open_data

import ane_train
from ane_train import Error
from ane_train.cli.main import main
from ane_train.inference.generator import SETUP
from ane_train.inference.request import GENERATOR_OPTIONS, REQUEST_FIELDS
from ane_train.options import DEVICE_OPTIONS, FIELDS
from ane_train.runs import prediction
from ane_train.runs.pooled_outputs import READING_OPTIONS
from ane_train.runs.scoring.evaluation import INPUT_OPTIONS
from ane_train.support import keywords
from ane_train.support.allowances import ALLOWANCES


def names(kind):
    return set(kind.__optional_keys__)


def test_the_typed_keywords_are_the_options():
    assert names(keywords.TrainingKeywords) == FIELDS.keys() - {"model", "data", "dashboard"}
    assert names(keywords.ScoringKeywords) == {
        "eval_batches",
        *INPUT_OPTIONS.split(),
        *DEVICE_OPTIONS,
    }
    assert names(keywords.ReadingKeywords) == set(READING_OPTIONS)
    assert names(keywords.RecordKeywords) == set(prediction.OPTIONS)
    assert names(keywords.DeviceKeywords) == set(GENERATOR_OPTIONS)
    assert names(keywords.GenerateKeywords) == {*SETUP, *REQUEST_FIELDS}
    assert typing.get_args(keywords.Allowance) == tuple(ALLOWANCES)
    for name, hint in typing.get_type_hints(keywords.TrainingKeywords).items():
        if (kind := FIELDS[name].metadata["kind"]).choices and not kind.many:
            assert typing.get_args(hint) == kind.choices, name


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("--seq-len must be small", "seq_len must be small"),
        ("give --seq-len 1,024, or --no-share-prefixes.", "give seq_len=1024, or share_prefixes=False."),
        ("add --allow unused-keys", 'add allow="unused-keys"'),
        ("--device is unknown, but --device gpu works", 'device is unknown, but device="gpu" works'),
        ("--resume goes on at --lr 1e-05", "resume=True goes on at lr=1e-05"),
        ("as in --columns prompt=q completion=a", 'as in columns={"prompt": "q", "completion": "a"}'),
        (
            "the run's `ane-train train --resume` isn't --pack",
            "the run's `ane-train train --resume` isn't pack=True",
        ),
        (
            """'a --lr' or "b --lr" in /c/--lr, or --theirs""",
            """'a --lr' or "b --lr" in /c/--lr, or --theirs""",
        ),
    ],
)
def test_a_message_names_keywords(message, expected, caplog):
    logging.getLogger("ane_train").warning(message)
    assert str(Error(message)) == caplog.messages[0] == expected


def test_the_same_mistake_names_a_flag_in_a_command_and_a_keyword_in_python(capsys):
    assert main(["train", "--model", "tiny", "--seq-len", "0"]) == 1
    assert "--seq-len must be" in capsys.readouterr().err
    with pytest.raises(Error, match=r"^seq_len must be"):
        ane_train.Trainer(runs.small_model(), seq_len=0)


def test_the_main_classes_say_what_they_are(tmp_path):
    (tmp_path / "story.txt").write_text(runs.story())
    dataset = open_data(tmp_path / "story.txt")
    assert repr(dataset).startswith("<Dataset story.txt: ") and "with " in repr(dataset.tokenizer)
    with runs.make_trainer(lora_rank=2) as trainer, ane_train.Generator(trainer.model) as generator:
        assert repr(trainer).startswith("<Trainer of small: LoRA of rank 2, step 0 of 10, batches of 1 x 32")
        assert repr(generator).startswith("<Generator of small on emulator")
        assert "lr=0.01" in repr(trainer.options) and "clip" not in repr(trainer.options)


def test_a_notebook_gets_one_bar_and_one_plot(tmp_path):
    base, data = tuning_jobs.save_base(tmp_path / "base"), tuning_jobs.write_chats(tmp_path / "c.jsonl", 20)
    source = f"import ane_train\nane_train.finetune({str(base)!r}, {str(data)!r}, steps=30, sample_tokens=2)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    outputs = nbclient.execute(notebook, timeout=300, kernel_name="python3").cells[0].outputs
    bar, plot = (each.data for each in outputs if each.output_type == "display_data")
    assert '<progress value="30" max="30"' in bar["text/html"]
    assert Image.open(io.BytesIO(base64.b64decode(plot["image/png"]))).width == 900
    printed = "".join(each.text for each in outputs if each.output_type == "stream")
    assert "finished at step 30" in printed and "step 1/" not in printed


def test_the_tests_end_by_saying_what_was_left_out():
    tool = f"{toolchain.MISSING_TOOL}: cc"
    skipped = [
        ("device/test_a.py::x", tool),
        ("tests/device/test_b.py::y", tool),
        ("mil/test_c.py::z", "slow"),
    ]
    assert "2 tests (2 in device)" in toolchain.left_out_line(skipped)
    assert toolchain.left_out_line(skipped[2:]) is None
