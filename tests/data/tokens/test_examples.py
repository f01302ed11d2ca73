"""A row starts as generation does, its reply ends with a stop token, and what a template drops is told."""

import json
import re

import pytest
from support.text_data import (
    QWEN3,
    STYLES,
    conversation,
    in_transformers,
    learnt_texts,
    make_tokenizer,
    open_all,
    rows_of,
    smollm2,
    targets_of,
)

from ane_train import Error
from ane_train.data import Tokenizer
from ane_train.support.allowances import allowing


def template(turn, opening):
    return (
        f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )


CHATML = template(
    "<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{{ '\n' }}", "<|im_start|>assistant{{ '\n' }}"
)
PLAIN = template("### {{ m.role + ':\n' + m.content + '\n\n' }}", "### assistant:{{ '\n' }}")
ENDS_LAST_TURN = CHATML.replace("<|im_end|>", "{{ '<|im_end|>' if loop.last else '<|next|>' }}")
CUTS_THOUGHTS = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
OPENS_THOUGHT = CUTS_THOUGHTS.replace("assistant{{ '\n' }}", "assistant{{ '\n<think>\n' }}")


def swallowing():
    """As Phi-3's: the token that opens a reply takes the white space after it."""
    files = make_tokenizer(chat_template=CHATML.replace("assistant{{", "assistant<think>{{")).files
    content = json.loads(files["tokenizer.json"])
    next(token for token in content["added_tokens"] if token["content"] == "<think>")["rstrip"] = True
    config = files["tokenizer_config.json"].replace(b"m.role + '", b"m.role + '<think>")
    return Tokenizer({"tokenizer.json": json.dumps(content).encode(), "tokenizer_config.json": config})


TOKENIZERS = {
    "SmolLM2": smollm2,
    "ChatML": lambda: make_tokenizer(chat_template=CHATML),
    "no marker": lambda: make_tokenizer(chat_template=PLAIN),
    "no marker, SentencePiece": lambda: make_tokenizer("llama2", chat_template=PLAIN),
    "no generation prompt": lambda: make_tokenizer(chat_template=template("{{ m.content }}<|im_end|>", "")),
    "no template": lambda: make_tokenizer("llama2", chat_template=None),
    "swallowing": swallowing,
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_row_starts_with_the_prompts_ids_and_the_reply_comes_back_whole_and_stops(name):
    tokenizer, replies = TOKENIZERS[name](), ["    return x + x", "\n\nthe cat", " a", "4", "\tb \n"]
    data = open_all([{"prompt": "def f(x):", "completion": reply} for reply in replies], tokenizer)
    head = tokenizer.encode_prompt("def f(x):")
    for reply, (ids, mask) in zip(replies, rows_of(data), strict=True):
        end = len(head) + sum(mask)
        assert (ids[: len(head)], mask.index(True) + 1) == (head, len(head))
        assert tokenizer.decode(ids[: end - 1]) == tokenizer.decode(head) + reply
        assert {ids[end - 1]} == data.stop_ids <= data.tokenizer.stop_ids
    assert sorted(each.reply for each in data.exchanges(held_out=False)) == sorted(replies)


@pytest.mark.parametrize("chat_template", [PLAIN, OPENS_THOUGHT, ENDS_LAST_TURN])
def test_replies_that_cannot_share_a_row_each_follow_their_own_generation_prompt(chat_template, caplog):
    tokenizer, turns = make_tokenizer(chat_template=chat_template), conversation("a", "one", "b", "two")
    data = open_all([{"messages": turns}], tokenizer)
    for count, (ids, mask) in zip((1, 3), rows_of(data), strict=True):
        prompt = tokenizer.chat_template.render(turns[:count], open_reply=True)
        assert ids[: mask.index(True) + 1] == tokenizer.encode(prompt)
    assert [text[-13:] for text in learnt_texts(data)] == ["one<|im_end|>", "two<|im_end|>"]
    assert "an example of its own" in caplog.text


@pytest.mark.parametrize("templated", [True, False])
@pytest.mark.parametrize("style", STYLES)
def test_start_and_end_tokens_appear_once_whoever_spells_them_out(style, templated, tmp_path, caplog):
    tokenizer = make_tokenizer(style) if templated else make_tokenizer(style, chat_template=None)
    start, end = (
        tokenizer.decode(ids, keep_special=True) for ids in (tokenizer.start_ids, [tokenizer.end_id])
    )

    def opened(start, end):
        (tmp_path / "a.txt").write_text(f"{start}the cat{end}")
        records = [{"prompt": f"{start}the", "completion": f"cat{end}"}, {"text": f"{start}the cat{end}"}]
        ids = [row for row, _ in rows_of(open_all(records, tokenizer))]
        ids.append(targets_of(open_all(tmp_path / "a.txt", tokenizer).all_batches(1)))
        return [[row.count(token) for token in (*tokenizer.start_ids, tokenizer.end_id)] for row in ids]

    # A row's padding repeats its last token, so equal counts need equal lengths too.
    spelled, bare = opened(start, end + "\n"), opened("", "")
    assert spelled == bare or (style == "llama2" and spelled[2] == bare[2])
    assert "control token" not in caplog.text


def test_the_stop_tokens_that_are_taught_join_the_generation_settings():
    base = make_tokenizer(chat_template=CHATML, eos_token="<|endoftext|>")
    settings = {"eos_token_id": base.end_id, "temperature": 0.5}
    base = Tokenizer(base.files | {"generation_config.json": json.dumps(settings).encode()})
    records = [{"prompt": "a", "completion": "<think>b"}]
    data, (marker, think) = open_all(records, base), base.encode("<|im_end|><think>")
    assert (data.stop_ids, data.special_target_ids) == ({marker}, {marker, think})
    kept = json.loads(data.tokenizer.files["generation_config.json"])
    assert kept == {"eos_token_id": [base.end_id, marker], "temperature": 0.5}
    resumed = open_all(records, Tokenizer(data.tokenizer.files))
    assert (resumed.fingerprint, resumed.tokenizer.files) == (data.fingerprint, data.tokenizer.files)


def test_a_tool_calls_own_marker_is_a_stop_token():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    data = open_all([{"messages": [*conversation("go"), call]}])
    assert data.stop_ids == set(data.tokenizer.encode("<|eom_id|>", start=False)) <= data.tokenizer.stop_ids


def test_a_tokenizer_that_names_no_end_token():
    records = [{"prompt": "a", "completion": "b"}, {"text": "a b"}]
    unnamed = make_tokenizer(chat_template=None, eos_token=None)
    data = open_all(records, unnamed)
    assert learnt_texts(data) == ["b<|endoftext|>", " b<|endoftext|>"]
    assert open_all(records, data.tokenizer).fingerprint == data.fingerprint
    renamed = unnamed.files["tokenizer.json"].replace(b"endoftext", b"other")
    with pytest.raises(Error, match="no end token"):
        open_all(records, Tokenizer(unnamed.files | {"tokenizer.json": renamed}))


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_thoughts_in_a_field_are_those_of_transformers(key, tmp_path, caplog):
    tokenizer = make_tokenizer(chat_template=QWEN3.replace("else ''", "else message.reasoning_content or ''"))
    turns = [*conversation("2+2="), {"role": "assistant", "content": "4", key: "Add them."}]
    data, reference = open_all([{"messages": turns}], tokenizer), in_transformers(tokenizer, tmp_path)
    expected = reference.apply_chat_template(turns)["input_ids"]
    assert rows_of(data)[0][0][: len(expected)] == expected
    assert tokenizer.chat_template.render(turns) == reference.apply_chat_template(turns, tokenize=False)
    assert learnt_texts(data) == ["<think>\nAdd them.\n</think>\n\n4<|im_end|>"]
    assert not caplog.records


@pytest.mark.parametrize(
    "reply", [{"content": "<think>Add them.</think>4"}, {"content": "4", "thinking": "Add them."}]
)
def test_thoughts_that_a_template_cuts_are_learnt_or_refused(reply, caplog):
    records = [{"messages": [*conversation("2+2="), {"role": "assistant"} | reply]}]
    opened = open_all(records, make_tokenizer(chat_template=OPENS_THOUGHT))
    assert (learnt_texts(opened), caplog.text) == (["Add them.\n</think>\n\n4<|im_end|>"], "")
    for _ in range(2):  # The second time, the tokens come from the cache.
        with pytest.raises(Error, match=r"1 of 1 record: .* a reply's thoughts.* allow=.thoughts."):
            open_all(records, make_tokenizer(chat_template=CUTS_THOUGHTS))


THINKS = CHATML.replace("m.content", "(thought if m.role == 'assistant' else '') + m.content").replace(
    "<|im_start|>{{",
    "{% set thought = '<think>' + ('\\n' + m.thinking if m.thinking and loop.last else '') + '</think>' %}"
    "<|im_start|>{{",
)


@pytest.mark.parametrize(
    ("opening", "expected"),
    [("<think>\n", ["early</think>one", "late</think>two"]), ("<think></think>", ["one", "two"])],
)
def test_a_template_that_spells_an_empty_thought_otherwise(opening, expected, caplog):
    turns = conversation("a", "one", "b", "two")
    turns[1]["thinking"], turns[3]["thinking"] = "early", "late"
    source = THINKS.replace("assistant{{ '\n' }}", f"assistant{{{{ '\n{opening}' }}}}")
    with allowing("thoughts"):
        data = open_all([{"messages": turns}], make_tokenizer(chat_template=source))
    assert sorted(learnt_texts(data)) == [f"{reply}<|im_end|>" for reply in expected]
    assert ("leaves out a reply's thoughts" in caplog.text) == (expected[0] == "one")


def test_a_tools_result_is_never_learnt():
    result = "{% if m.tool_calls %}call {{ loop.nextitem.content }}{% endif %}<|im_end|>"
    source = CHATML.replace("<|im_end|>", result)
    turns = [{"role": "assistant", "tool_calls": [{"name": "f"}]}, {"role": "tool", "content": "sun"}]
    with pytest.raises(Error, match="puts message 3 inside the reply before it"):
        open_all([{"messages": [*conversation("go"), *turns]}], make_tokenizer(chat_template=source))


def test_tools_take_the_template_for_tools_or_are_refused(tmp_path, caplog):
    record = {"messages": conversation("a", "b"), "tools": [{"name": "f"}]}
    files = make_tokenizer(chat_template=None).files | {"chat_template.jinja": CHATML.encode()}
    both = Tokenizer(
        files | {"additional_chat_templates/tool_use.jinja": b"{{ tools | tojson }}" + CHATML.encode()}
    )
    expected = in_transformers(both, tmp_path).apply_chat_template(record["messages"], tools=record["tools"])
    assert rows_of(open_all([record], both))[0][0][: len(expected["input_ids"])] == expected["input_ids"]
    assert not caplog.records
    with pytest.raises(Error, match=r'no chat template of this model shows the tools.* allow="tools"'):
        open_all([record], Tokenizer(files))


@pytest.mark.parametrize("arguments", ['{"days": 2}', {"days": 2}])
def test_a_template_that_takes_arguments_as_text_gets_them_so(arguments):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.arguments }}{% endfor %}<|im_end|>"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "w", "arguments": arguments}}]}
    tokenizer = make_tokenizer(chat_template=CHATML.replace("<|im_end|>", calls))
    data = open_all([{"messages": [*conversation("go"), call]}], tokenizer)
    assert learnt_texts(data) == ['{"days": 2}<|im_end|>']


@pytest.mark.parametrize("style", ["llama3", "llama2", "ChatML"])
def test_a_prompt_in_the_template_already_is_templated_once(style, caplog):
    tokenizer = make_tokenizer(style) if style in STYLES else make_tokenizer(chat_template=CHATML)
    prompt = tokenizer.chat_template.render(conversation("2+2="), open_reply=True)
    records = [{"prompt": text, "completion": "4"} for text in ("2+2=", prompt, prompt.strip())]
    plain, *templated = rows_of(open_all(records, tokenizer))
    assert templated == [plain, plain]
    assert "2 of 3 records: the prompt is in the chat template already" in caplog.text


@pytest.mark.parametrize(
    ("record", "notice"),
    [
        ({"prompt": "a<|im_end|>b", "completion": "c"}, "spells out a control token.*: <.im_end.>"),
        ({"text": "<b><|im_start|>$10</b>"}, "spells out a control token"),
        ({"prompt": "[INST] a [/INST]", "completion": "c"}, "put in a second"),
        ({"messages": conversation("a", "b", system="Be brief.")}, "leaves out or changes .* system's turn"),
        ({"prompt": "cafe\u0301", "completion": "c"}, "accents are separate"),
        ({"prompt": "", "completion": "c"}, "the prompt is empty"),
        ({"prompt": "a\xa0b", "completion": "c"}, "no-break spaces"),
    ],
)
def test_what_the_model_will_see_otherwise_than_the_user_may_think(record, notice):
    tokenizer = make_tokenizer(
        chat_template=CHATML.replace("in messages", "in messages if m.role != 'system'")
    )
    with allowing(["turns", "double-template"]):
        (found,) = open_all([{"text": "a b"}, record], tokenizer).summary.notices
    assert found.startswith("1 of 2 records: ")
    assert re.search(notice, found)


def test_control_tokens_in_a_text_file_are_counted(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("the cat")
    (tmp_path / "b.html").write_text("<p>Now <s>$10</s> $8</p>\n" * 2000)
    open_all(tmp_path, make_tokenizer("llama2"))
    assert "4,000 places: the text spells out a control token" in caplog.text
    assert "b.html: <s>)" in caplog.text


def test_a_messages_key_that_nothing_reads_is_listed():
    turns = [{"role": "user", "content": "a", "name": "Ann"}, {"role": "assistant", "content": "b"}]
    assert open_all([{"messages": turns}]).summary.ignored_keys == ("a message's name",)
