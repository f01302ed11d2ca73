import json

import pytest

from ane_train import Error
from ane_train.cli import flags
from ane_train.cli.main import COMMANDS, main
from ane_train.options import FIELDS, Options, flag

CHANGED = {
    "model": "some/model",
    "scratch": True,
    "data": ["a b.txt", "c,d.txt"],
    "eval_data": ["v.txt"],
    "mix": [3, 0.5],
    "allow": ["tools", "thoughts"],
    "patience": 2,
    "tokenizer": "words",
    "mask_prompt": False,
    "compact_vocab": True,
    "loss": "orpo",
    "template_args": '{"enable_thinking": false}',
    "beta": 0.5,
    "teacher": "large",
    "teacher_quantize": "int8",
    "divergence": "reverse",
    "on_policy": 0.5,
    "steps": 7,
    "epochs": 2.5,
    "pack": True,
    "share_prefixes": True,
    "chat_template": "chatml",
    "add_tokens": ["<a>", "<b>"],
    "gpu_share": "auto",
    "columns": ["prompt=a question", "completion=answer"],
    "warmup": 0.25,
    "schedule": "linear",
    "accum": 2,
    "batch_size": 3,
    "mini_batch_size": 2,
    "seq_len": 100,
    "optimizer": "muon",
    "lr": 1e-5,
    "clip": 0,
    "weight_decay": 0.5,
    "seed": 0,
    "reward": ["json", "regex:^a b"],
    "reward_weights": [2, -0.5],
    "group_size": 3,
    "prompts_per_step": 5,
    "max_tokens": 9,
    "temperature": 0.7,
    "sample_on": "gpu",
    "profile": True,
    "lora_rank": 4,
    "lora_layers": 3,
    "lora_alpha": 12,
    "lora_targets": ["v_proj", "q_proj"],
    "adapter": "old",
    "quantize": "int8",
    "out": "there",
    "resume": True,
    "save_every": 5,
    "keep_checkpoints": 1,
    "eval_every": 0,
    "eval_batches": 3,
    "max_time": "1h30m",
    "sample_prompt": "Once upon",
    "sample_tokens": 9,
    "dashboard": True,
    "report_to": ["wandb"],
    "device": "emulator",
    "chip": "m1",
    "arithmetic": "fast",
    "avoid": ["weight-left", "dense-packing"],
    "plan": "classic",
    "weights": "baked",
    "activation": "sigmoid",
    "tile": 1024,
    "dw_share": 0.25,
    "classifier_share": 1,
    "fold": 4,
    "lanes": 2,
    "recompute": "on",
    "offload": "off",
    "compile_budget": 50,
}


def parse(*words):
    parser = flags.Parser()
    parser.add_argument("--config")
    flags.add_option_flags(parser)
    return flags.given_options(parser.parse_strictly([str(word) for word in words]))


@pytest.mark.parametrize("name", FIELDS)
def test_an_option_means_the_same_as_a_flag_in_a_file_and_in_python(name, tmp_path):
    value = CHANGED[name]
    if isinstance(value, bool):
        words = [flag(name if value else f"no_{name}")]
    else:
        words = [flag(name), *(value if isinstance(value, list) else [value])]
    (tmp_path / "run.toml").write_text(f"{name} = {json.dumps(value)}\n")
    from_python = Options.from_keywords(**{name: value})
    assert from_python != Options()
    assert parse(*words) == parse("--config", tmp_path / "run.toml") == {name: getattr(from_python, name)}
    assert Options.from_keywords(**json.loads(json.dumps(from_python.to_json()))) == from_python


def test_a_flag_wins_over_the_file(tmp_path):
    (tmp_path / "run.toml").write_text("steps = 5\nseq-len = 64\n")
    assert parse("--steps", 6, "--config", tmp_path / "run.toml") == {"steps": 6, "seq_len": 64}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "run.toml").write_bytes('sample_prompt = "café"\r\n\r\nsteps = 5\r\n'.encode(encoding))
    assert parse("--config", tmp_path / "run.toml") == {"sample_prompt": "café", "steps": 5}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"mask_promt = true", "did you mean mask_prompt"),
        (b"lr = nan", "lr must be a finite number"),
        (b'steps = "5"', "steps must be a whole number"),
        (b"steps = 5\nlr =\n", "line 2"),
        (b"[train]\nsteps = 5", r"remove the heading \[train\]"),
        (b"seq_len = 5\nseq-len = 6", "set twice"),
        (b"\xff\x00", "not valid TOML"),
        (b"data = " + b"[" * 5000, "not valid TOML"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, contents, message):
    (tmp_path / "run.toml").write_bytes(contents)
    with pytest.raises(Error, match=f"run.toml.*{message}"):
        parse("--config", tmp_path / "run.toml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --mask-promt", "did you mean --mask-prompt"),
        ("train --seq_len=5", "did you mean --seq-len"),
        ("train --lr nan", "--lr must be a finite number"),
        ("train --steps ten", "--steps must be a whole number"),
        ("train --steps", "expected one argument"),
        ("train --config absent.toml", "cannot read absent.toml"),
        ("train", "--model is needed"),
        ("trian", "did you mean train"),
        ("export run", "--to"),
    ],
)
def test_a_bad_command_line_gives_one_message(refusal, words, message):
    assert message in refusal(words.split())


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    assert main([]) == 0
    assert command in capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert f"usage: ane-train {command}" in text
    assert " )" not in text  # a default with no words
