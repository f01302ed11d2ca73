"""A long chat takes work in proportion to its length, and gives what the whole conversation would."""

import random

import pytest
from support.text_data import LLAMA3, QWEN3, conversation, make_tokenizer, prose, smollm2

from ane_train import Error
from ane_train.data.records.kinds import Chat
from ane_train.data.records.notes import Notes
from ane_train.data.records.rules import Rules
from ane_train.data.tokens import replies
from ane_train.data.tokens.examples import Encoder
from ane_train.tokenizer import sandbox

CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}
TOKENIZERS = {
    "SmolLM2": smollm2,
    "llama2": lambda: make_tokenizer("llama2"),
    "llama3": lambda: make_tokenizer("llama3"),
    "qwen3": make_tokenizer,
    "opens a thought": lambda: make_tokenizer(
        chat_template=QWEN3.replace("assistant\\n", "assistant\\n<think>")
    ),
    "numbers its turns": lambda: make_tokenizer(
        "llama3", chat_template=LLAMA3.replace("message.content | trim", "(loop.index ~ message.content)")
    ),
}


def chat(length, seed=0, calls=0.0, thoughts=0.0, unlearnt=0.0):
    generator = random.Random(seed)
    messages = conversation("Go.", system="Be brief.")
    while len(messages) < length - 2:
        said = prose(generator.randint(1, 5), generator.random())
        is_call = generator.random() < calls
        reply = dict(CALL) if is_call else {"role": "assistant", "content": said}
        if generator.random() < thoughts:
            reply["content"] = f"<think>\nHm, {said}\n</think>\n\n{reply['content']}"
        if generator.random() < unlearnt:
            reply["weight"] = 0
        messages += [reply, {"role": "tool" if is_call else "user", "content": said}]
    return Chat([*messages, {"role": "assistant", "content": "Done."}])


def encoded(record, tokenizer):
    notes = Notes()
    examples = Encoder(tokenizer, Rules(), notes).encode(record)
    return [(each.ids, each.targets.tolist()) for each in examples], notes


@pytest.mark.parametrize("name", TOKENIZERS)
def test_excerpts_give_the_ids_and_targets_of_the_whole_conversation(name, monkeypatch):
    tokenizer = TOKENIZERS[name]()
    calls = 0 if name in ("SmolLM2", "llama2") else 0.7
    chats = [chat(40, seed, calls * (seed % 2), thoughts=seed / 10, unlearnt=0.1) for seed in range(6)]
    quick = [encoded(each, tokenizer) for each in chats]
    monkeypatch.setattr(replies, "MOST_REPLIES_WITHOUT_EXCERPTS", 1000)
    assert quick == [encoded(each, tokenizer) for each in chats]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("SmolLM2", {}), ("llama2", {}), ("qwen3", {"thoughts": 1}), ("qwen3", {"thoughts": 1, "calls": 1})],
)
def test_ten_times_the_messages_take_at_most_twelve_times_the_rendering(name, settings, monkeypatch):
    tokenizer, render, sizes = TOKENIZERS[name](), sandbox.Template.render, []

    def counting(template, **variables):
        sizes[-1] += len(text := render(template, **variables))
        return text

    monkeypatch.setattr(sandbox.Template, "render", counting)
    for length in (100, 1000):
        sizes.append(0)
        encoded(chat(length, **settings), tokenizer)
    assert 0 < sizes[1] <= 12 * sizes[0]


def test_a_fault_deep_in_a_long_chat_names_its_own_message():
    record = chat(60)
    record.messages[40] = CALL
    with pytest.raises(
        Error, match=r"message 41: the model's chat template leaves out the tool calls; .*chat_template"
    ):
        encoded(record, make_tokenizer("llama2"))
