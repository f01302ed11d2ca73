"""Each reply is learnt once, after exactly the ids that generation feeds, and nothing else is learnt."""

import itertools
import re

import pytest
from support.chat_shapes import GEMMA4, random_chat, shaped_tokenizer
from support.text_data import conversation, in_transformers, learnt_texts, open_all

from ane_train import Error
from ane_train.data import Tokenizer
from ane_train.data.records.kinds import Chat, Pair
from ane_train.data.records.notes import Notes
from ane_train.data.records.rules import Rules
from ane_train.data.tokens.examples import Encoder

CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}
GEMMA4_CALL = "<|tool_call>call:f{}<tool_call|><|tool_response>"


def lessons(tokenizer, record):
    """Gives each unbroken run of targets as text, with the ids before it."""
    found = []
    for example in Encoder(tokenizer, Rules(), Notes()).encode(record):
        for is_target, run in itertools.groupby(range(len(example.ids)), example.targets.__getitem__):
            places = list(run)
            if is_target:
                text = tokenizer.decode([example.ids[place] for place in places], keep_special=True)
                found.append((example.ids[: places[0]], text))
    return found


def fed(reference, messages, tools=None, thinking=False):
    switches = {"enable_thinking": True} if thinking else {}
    return reference.apply_chat_template(messages, tools=tools, add_generation_prompt=True, **switches)[
        "input_ids"
    ]


def check_chat(tokenizer, reference, messages, tools):
    taught = lessons(tokenizer, Chat(messages, tools))
    found = {tuple(ids): text for ids, text in taught}
    assert len(found) == len(taught)
    for number, message in enumerate(messages):
        if message["role"] != "assistant" or not message.get("weight", 1):
            continue
        thinking = "reasoning_content" in message
        prompt = fed(reference, messages[:number], tools, thinking)
        text = found.pop(tuple(prompt))
        expected = [f"idea{number}."] if thinking else []
        expected.append(message["content"] or f"place{number}.")
        assert re.findall(r"(?:rule|question|idea|place|result|answer)\d+\.", text) == expected
        # It is the end of transformers' text for the chat so far, and its last token is a marker.
        switches = {"enable_thinking": True} if thinking else {}
        whole = reference.apply_chat_template(messages[: number + 1], tools=tools, tokenize=False, **switches)
        is_opened_in_vain = not thinking and reference.decode(prompt).endswith("<think>")
        assert whole.rstrip().endswith(text.removeprefix("\n</think>\n\n") if is_opened_in_vain else text)
        assert text.endswith(tuple(tokenizer.control_tokens))
        if thinking:
            assert reference.decode(prompt) + text == whole.rstrip()
    assert not found


@pytest.mark.parametrize(
    "shape", ["llama2", "llama3", "qwen3", "qwen3.5", "qwen3.5 that thinks", "gemma4", "mistral", "lfm2.5"]
)
def test_seeded_chats(shape, tmp_path):
    tokenizer = shaped_tokenizer(shape)
    reference = in_transformers(tokenizer, tmp_path)
    for seed in range(12):
        chat = random_chat(seed, thoughts=not shape.startswith(("llama", "mistral")), calls=shape != "llama2")
        check_chat(tokenizer, reference, *chat)


@pytest.mark.parametrize("shape", ["qwen3", "qwen3.5", "gemma4"])
def test_a_thought_in_each_of_three_turns_is_learnt_even_if_the_answer_repeats_it(shape):
    turns = conversation("a", "one", "b", "two", "c", "three")
    for turn in turns[1::2]:
        turn["thinking"] = turn["content"]
    form = {
        "qwen3": "<think>\n{0}\n</think>\n\n{0}<|im_end|>",
        "qwen3.5": "{0}\n</think>\n\n{0}<|im_end|>",
        "gemma4": "<|channel>thought\n{0}\n<channel|>{0}<turn|>",
    }[shape]
    data = open_all([{"messages": turns}], shaped_tokenizer(shape))
    assert learnt_texts(data) == [form.format(word) for word in ("one", "two", "three")]


def test_a_gemma4_template_that_writes_thoughts_only_before_calls_teaches_the_same():
    tokenizer = shaped_tokenizer("gemma4")
    source = GEMMA4.replace(
        "if message.reasoning_content", "if message.tool_calls and message.reasoning_content"
    )
    earlier = Tokenizer(tokenizer.files | {"chat_template.jinja": source.encode()})
    for seed in range(4):
        chat = Chat(*random_chat(seed))
        assert sorted(lessons(earlier, chat)) == sorted(lessons(tokenizer, chat))


def test_a_lost_thought_is_refused_even_if_the_answer_repeats_it():
    turns = [*conversation("2+2="), {"role": "assistant", "content": "4", "thinking": "4"}]
    with pytest.raises(Error, match='allow="thoughts"'):
        open_all([{"messages": turns}], shaped_tokenizer("llama3"))


def test_a_thought_in_the_content_enables_thinking_and_a_reply_without_one_does_not(tmp_path, caplog):
    tokenizer = shaped_tokenizer("qwen3.5")
    reference = in_transformers(tokenizer, tmp_path)
    thoughtful, plain = conversation("a", "<think>hm</think>one"), conversation("a", "two")
    assert lessons(tokenizer, Chat(thoughtful)) == [
        (fed(reference, plain[:1], thinking=True), "hm\n</think>\n\none<|im_end|>")
    ]
    assert lessons(tokenizer, Chat(plain)) == [(fed(reference, plain[:1]), "two<|im_end|>")]
    open_all([{"messages": thoughtful}, {"messages": plain}], tokenizer)
    assert re.search("1 of 2 records: .*enable_thinking", caplog.text)


@pytest.mark.parametrize(
    ("shape", "rejected"), [("qwen3.5", "\n</think>\n\ntwo<|im_end|>"), ("gemma4", "<channel|>two<turn|>")]
)
def test_both_sides_of_a_pair_follow_one_prompt_if_only_one_has_a_thought(shape, rejected, tmp_path):
    tokenizer = shaped_tokenizer(shape)
    asked = [*conversation("a"), CALL | {"weight": 0}, {"role": "tool", "content": "sun"}]
    better = {"role": "assistant", "content": "one", "reasoning_content": "hm"}
    worse = {"role": "assistant", "content": "two"}
    first, second = lessons(tokenizer, Pair(Chat([*asked, better]), Chat([*asked, worse])))
    assert first[0] == second[0] == fed(in_transformers(tokenizer, tmp_path), asked, thinking=True)
    assert first[1].startswith("hm\n")
    assert second[1] == rejected


@pytest.mark.parametrize(
    "turns",
    [
        [CALL, {"role": "tool", "content": "sun"}, {"role": "assistant", "content": "Fine."}],
        [CALL | {"tool_responses": [{"response": "sun"}], "content": "Fine."}],
        [CALL | {"tool_responses": [{"response": "sun"}]}, {"role": "assistant", "content": "Fine."}],
    ],
)
def test_a_result_inside_the_models_turn_is_not_learnt(turns, tmp_path):
    tokenizer, messages = shaped_tokenizer("gemma4"), [*conversation("go"), *turns]
    data = open_all([{"messages": messages}], tokenizer)
    assert learnt_texts(data) == [f"{GEMMA4_CALL}Fine.<turn|>"]
    assert data.stop_ids == set(tokenizer.encode("<|tool_response><turn|>", start=False))
    reference = in_transformers(tokenizer, tmp_path)
    answered = [messages[0], CALL, {"role": "tool", "content": "sun"}]
    assert [ids for ids, _ in lessons(tokenizer, Chat(messages))] == [
        fed(reference, answered[:1]),
        fed(reference, answered),
    ]


def test_results_in_a_form_that_the_template_does_not_read_are_refused():
    turns = [*conversation("go"), CALL | {"tool_responses": [{"response": "sun"}], "content": "Fine."}]
    with pytest.raises(Error, match=r'message 2: .* leaves out "tool_responses"'):
        open_all([{"messages": turns}], shaped_tokenizer("qwen3"))
