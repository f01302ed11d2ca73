"""A template's arguments reach training and generation, and follow the model into its exports."""

import io
import json
import sys

import pytest
from support.chat_shapes import SHAPES
from support.generation import model_pair
from support.text_data import conversation, in_transformers, make_tokenizer, write_jsonl

import ane_train
from ane_train.cli.main import main
from ane_train.data import Tokenizer
from ane_train.inference import Generator
from ane_train.inference.text import encode_prompt

TEMPLATE = "{{ mood or 'calm' }}" + SHAPES["qwen3.5"]
TOKENIZER = make_tokenizer(chat_template=TEMPLATE)
TOOLS = [{"name": "look"}]
QUICK = ["--max-tokens", "1", "--device", "emulator"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    _, model = model_pair(vocab_size=384)
    model.tokenizer_files = TOKENIZER.files
    model.save(folder := tmp_path_factory.mktemp("base") / "model")
    return folder


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    reference = in_transformers(TOKENIZER, tmp_path_factory.mktemp("reference"))

    def prompt(text="hi", **args):
        return reference.apply_chat_template(conversation(text), add_generation_prompt=True, **args)[
            "input_ids"
        ]

    return prompt


@pytest.fixture
def fed(monkeypatch):
    """Collects the ids of each prompt that is continued."""
    from ane_train.inference.scheduler import Continuation

    prompts, begin = [], Continuation.__init__

    def recording(self, prompt, *rest, **keywords):
        prompts.append(list(prompt))
        begin(self, prompt, *rest, **keywords)

    monkeypatch.setattr(Continuation, "__init__", recording)
    return prompts


def run(*words):
    assert main(list(map(str, words))) == 0


def test_keywords_give_the_prompt_of_transformers(base, expected, fed):
    asked = {"tools": TOOLS, "enable_thinking": True, "template_args": {"mood": "glad"}, "max_tokens": 1}
    with Generator(base, device="emulator") as generator:
        generator.generate("hi", **asked)
        generator.generate_many([conversation("hi")], **asked)
        generator.generate("hi", max_tokens=1)
    assert fed == [expected(tools=TOOLS, enable_thinking=True, mood="glad")] * 2 + [expected()]


def test_flags_give_it_too_and_a_record_wins_over_them(base, expected, fed, tmp_path, monkeypatch):
    flags = ["--tools", json.dumps(TOOLS), "--enable-thinking", "--template-args", '{"mood": "glad"}', *QUICK]
    own = {"prompt": "hi", "tools": [{"name": "own"}], "chat_template_kwargs": {"enable_thinking": False}}
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n"))
    run("chat", "--model", base, *flags)
    run("generate", "--model", base, "--prompt", "hi", *flags)
    prompts = write_jsonl(tmp_path / "asked.jsonl", [{"prompt": "hi"}, own])
    run("generate", "--model", base, "--prompts", prompts, *flags)
    assert fed[:3] == [expected(tools=TOOLS, enable_thinking=True, mood="glad")] * 3
    assert fed[3:] == [expected(tools=own["tools"], mood="glad")]


@pytest.mark.parametrize(
    ("asked", "problem"),
    [
        ({"template_args": {"enable_thinkin": True}}, "never reads .* did you mean enable_thinking"),
        ({"template_args": {"state": 1}}, "never reads 'state'; it reads .*mood"),
        ({"template_args": {"messages": []}}, "comes from the conversation"),
        ({"template_args": {"enable_thinking": "false"}}, "must be true or false"),
        ({"template_args": {"enable_thinking": True}, "enable_thinking": False}, "different values"),
        ({"enable_thinking": True, "chat": False}, "chat=False"),
        ({"tools": [print]}, "tools must be a JSON list"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(asked, problem):
    with pytest.raises(ane_train.Error, match=problem):
        encode_prompt(TOKENIZER, "hi", **asked)


def test_tools_that_the_template_does_not_show_are_refused():
    with pytest.raises(ane_train.Error, match='allow="tools"'):
        encode_prompt(make_tokenizer("llama3"), "hi", tools=TOOLS)


@pytest.mark.parametrize("mood", ['#} {{ "\\\n\u2028 %} 🙂', {"a": {"b": [None, True, -1.5e-9]}}, 3])
def test_any_value_is_kept_in_the_template(mood, expected, tmp_path):
    kept = Tokenizer(TOKENIZER.with_template_args({"mood": "old"}).with_template_args({"mood": mood}).files)
    theirs = in_transformers(kept, tmp_path).apply_chat_template(
        conversation("hi"), add_generation_prompt=True
    )
    assert encode_prompt(kept, "hi") == theirs["input_ids"] == expected(mood=mood)
