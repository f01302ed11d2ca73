import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.generation import tokenizer_files

from ane_train import Error
from ane_train.data import Tokenizer
from ane_train.inference.text import decode_stream, encode_prompt, until_stop


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_chat_prompt_has_the_tokens_that_transformers_gives(tmp_path, system):
    for name, content in tokenizer_files(chat=True).items():
        (tmp_path / name).write_bytes(content)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), Tokenizer(tokenizer_files(chat=True))
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": "Who?"}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert encode_prompt(ours, "Who?", None, system) == expected
    assert encode_prompt(ours, "Who?", False, None) == theirs.encode("Who?")


@pytest.mark.parametrize(
    ("prompt", "chat", "system", "message"),
    [
        ("Who?", False, "Be brief.", "chat=False leaves out"),
        ("Who?", None, "a\udcff", "^system is not valid Unicode at character 2"),
        ([1, 2], None, None, "the prompt must be text or a list of messages, not list"),
    ],
)
def test_bad_prompts_are_refused(prompt, chat, system, message):
    with pytest.raises(Error, match=message):
        encode_prompt(Tokenizer(tokenizer_files(chat=True)), prompt, chat, system)


def test_characters_of_several_tokens_arrive_whole():
    tokenizer = Tokenizer(tokenizer_files())
    assert list(decode_stream(tokenizer, [], tokenizer.encode("é鷺🦊"))) == ["é", "鷺", "🦊"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("abc", max_size=20), st.text("abc", min_size=1, max_size=4), st.integers(1, 5))
def test_text_ends_before_a_stop_however_it_is_cut(text, stop, size):
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert "".join(until_stop(pieces, [stop])) == text.partition(stop)[0]


def test_only_a_possible_start_of_a_stop_is_held_back():
    pieces = iter(["one <", "b> two <", "/s> three", "never read"])
    assert list(until_stop(pieces, ["three", "</s>"])) == ["one ", "<b> two "]
    assert next(pieces) == "never read"
