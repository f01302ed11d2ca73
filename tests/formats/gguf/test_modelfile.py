"""Ollama writes the prompt that the model's own template writes."""

import json
import random

import pytest
from support.export_models import (
    CHATML,
    always_saying,
    as_files,
    byte_level_files,
    published_template,
    reciting,
    small_model,
)
from support.gguf_programs import llama_ids, llama_prompt_ids, llama_server, ollama_server
from support.models import load_reference, random_reference
from support.real_data import real_file

import ane_train
from ane_train import Error, formats
from ane_train.data import Tokenizer
from ane_train.support.allowances import allowing

WITH_DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}"
    '{{ \'<|im_start|>system\\nSay """{{ é }}""" \\\\ <|im_end|>\\n\' }}{% endif %}' + CHATML
)
# As in Llama 2 and Gemma: a start token, and the system message inside the first question.
FOLDING_SYSTEM = (
    "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
    "{% for m in messages[1 if has_system else 0:] %}{% if m.role == 'user' %}[INST] "
    "{% if loop.first and has_system %}<<SYS>>{{ messages[0].content }}<</SYS>>{% endif %}"
    "{{ m.content }} [/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
THINKING = CHATML.replace("assistant\\n' }}", "assistant\\n<think></think>' }}")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def chat_of(*roles):
    return [{"role": role, "content": f"Message {index}, é"} for index, role in enumerate(roles)]


def created(ollama, model, folder):
    formats.export(model, folder, "gguf")
    ollama.create(folder.name, folder)
    return folder.name


@pytest.mark.parametrize(
    ("template", "start"),
    [(WITH_DEFAULT_SYSTEM, False), (FOLDING_SYSTEM, True), (THINKING, False)],
    ids=["default_system", "folding_system", "thinking"],
)
def test_prompts(template, start, ollama, tmp_path, caplog):
    files = byte_level_files(template=template, start=start)
    name, tokenizer = created(ollama, small_model(files), tmp_path), Tokenizer(files)
    for messages in (chat_of("user"), chat_of("system", "user"), chat_of(*["user", "assistant"] * 3, "user")):
        ours = tokenizer.chat_template.render(messages, open_reply=True)
        theirs = ollama.prompt(name, messages)
        assert "<|begin|>" * start + theirs == ours
        assert ollama.chat(name, messages)["prompt_eval_count"] == len(tokenizer.encode(ours, start=False))
    assert not caplog.text


WEATHER = {
    "name": "weather",
    "description": 'Gives a city\'s <weather> & "wind", in °C.\nOr °F.',
    "parameters": {
        "type": "object",
        "properties": {
            "town": {"type": "string", "description": "It's its name."},
            "days": {"type": "array", "items": {"type": "integer", "minimum": 0}, "description": "From now."},
            "unit": {"type": ["string", "null"], "enum": ["C", "F"]},
            "where": {"type": "object", "properties": {"y": {"type": "number"}, "x": {"type": "number"}}},
        },
        "required": ["town", "days"],
    },
}
CLOCK = {"name": "clock", "description": "Ticks.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, CLOCK)]
ARGUMENTS = {"town": 'Zoë\'s "A" <b>', "days": [1, 2.5], "unit": True, "where": {"x": None, "y": "z"}}


def random_chat(seed, with_tools):
    """A chat that waits for a reply, as Ollama's clients send it."""
    generator, messages = random.Random(seed), []

    def add(role, text=True, **more):
        padding = generator.choice(["", "", " ", "\t"])
        content = f'{padding}{role} {len(messages)}, "é"{padding}' if text else ""
        if role == "assistant" and generator.random() < 0.5:
            more["thinking"] = f"idea {len(messages)}"
        messages.append({"role": role, "content": content, **more})

    if generator.random() < 0.5:
        add("system")
    for _ in range(generator.randint(1, 3)):
        add("user")
        for _ in range(generator.choice([0, 1, 1, 2]) if with_tools else 0):
            calls = []
            for number in range(generator.choice([1, 1, 2])):
                arguments = dict(list(ARGUMENTS.items())[: generator.randrange(5)])
                function = {"name": "weather" if arguments else "clock", "arguments": arguments}
                calls.append({"id": f"{len(messages):08}{number}", "type": "function", "function": function})
            add("assistant", generator.random() < 0.3, tool_calls=calls)
            for call in calls:
                name = call["function"]["name"]
                add("tool", tool_call_id=call["id"], tool_name=name, name=name)
        add("assistant")
    return messages[:-1]


USUAL_TEMPLATES = ["qwen3", "qwen3_5_think", "llama3_2"]
OTHER_TEMPLATES = (
    "qwen2_5 qwen3_5_nothink qwen3_instruct_2507 qwen3_thinking_2507 qwen3_6 llama3 llama3_1 gemma3 phi3 "
    "phi4 mistral mistral_7b_v0_3 mistral_nemo mistral_medium_3_5 olmo3_instruct olmo3_think lfm2 lfm2_v2 "
    "lfm2_2_5 lfm2_2_5_v3 smollm2 smollm3 tinyllama deepseek_r1_distill"
)


@pytest.mark.parametrize(
    "name",
    [*USUAL_TEMPLATES, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_TEMPLATES.split())],
)
def test_tools_thoughts_and_later_turns_are_as_the_published_template_writes_them(name, ollama, tmp_path):
    files = byte_level_files(template=published_template(name))
    model, template = created(ollama, small_model(files), tmp_path), Tokenizer(files).chat_template
    takes_tools = "tools" in ollama.show(model)["capabilities"]
    assert takes_tools == (not template.hides(chat_of("user"), TOOLS))
    compared = 0
    for seed in range(30):
        tools = TOOLS if takes_tools and seed % 3 else None
        messages = random_chat(seed, with_tools=bool(tools) and name != "smollm3")  # Its calls are text.
        try:
            ours = template.render(messages, tools, open_reply=True)
        except Error:  # Some refuse two calls at once.
            continue
        assert ollama.prompt(model, messages, tools=tools) == ours
        compared += 1
    assert compared > 15


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_thinking_2507"])
def test_thinking_can_be_turned_off(name, ollama, tmp_path):
    model = created(ollama, small_model(byte_level_files(template=published_template(name))), tmp_path)
    assert ollama.prompt(model, chat_of("user"), think=False).endswith("assistant\n<think>\n\n</think>\n\n")


JSON_CALL = ['<tool_call>\n{"name": "weather", "arg', 'uments": {"town": "Oslo"}}\n</tool_call>']
XML_CALL = [
    "<tool_call>\n<function=weather>\n<parameter=town>\nOslo",
    "\n</parameter>\n</function>\n</tool_call>",
]
THOUGHT = ["<think>\nHm", ".\n</think>\n\n"]


@pytest.mark.parametrize(
    ("name", "reply", "thought"),
    [
        ("qwen3", THOUGHT + JSON_CALL, "Hm."),
        ("qwen3_5_think", ["Hm", THOUGHT[1], *XML_CALL], "Hm."),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("qwen3_thinking_2507", ["Hm", THOUGHT[1], *JSON_CALL], "Hm."),
                ("qwen3_5_nothink", XML_CALL, ""),
                ("smollm3", THOUGHT + JSON_CALL, "Hm."),
                ("llama3_2", ['{"name": "weather", "parameters": {"town": "Oslo"}}'], ""),
                ("mistral_nemo", ['[TOOL_CALLS][{"name": "weather", "arguments": {"town": "Oslo"}}]'], ""),
                ("mistral_medium_3_5", ['[TOOL_CALLS]weather[ARGS]{"town": "Oslo"}'], ""),
                ("olmo3_instruct", ['<function_calls>weather(town="Oslo")</function_calls>'], ""),
                ("lfm2_2_5", ['<|tool_call_start|>[weather(town="Oslo")]<|tool_call_end|>'], ""),
            ]
        ),
    ],
)
def test_a_model_calls_a_tool_and_thinks_with_no_stray_tag(name, reply, thought, ollama, tmp_path):
    model = created(ollama, reciting(byte_level_files(template=published_template(name)), reply), tmp_path)
    message = ollama.chat(model, chat_of("user"), 9, tools=TOOLS)["message"]
    (call,) = (each["function"] for each in message["tool_calls"])
    assert (call["name"], call["arguments"]) == ("weather", {"town": "Oslo"})
    assert (message["content"], message.get("thinking", "").strip()) == ("", thought)


@pytest.mark.parametrize("system", ["Extract JSON.\n\nBe brief, é.", 'Say """{{ a }}""" \\n\t{% b %}\u00a0"'])
def test_both_programs_give_the_runs_system_prompt_to_a_chat_that_has_none(system, ollama, tmp_path):
    files = byte_level_files(template=WITH_DEFAULT_SYSTEM)
    model, tokenizer = small_model(files), Tokenizer(files)
    model.lineage.system_prompt = system
    name, later = created(ollama, model, tmp_path), chat_of("user", "assistant", "user")
    trained, own = [{"role": "system", "content": system}, *later], chat_of("system", "user")
    with llama_server(tmp_path) as post:
        for sent, meant in ((later, trained), (own, own)):
            ours = tokenizer.chat_template.render(meant, open_reply=True)
            assert ollama.prompt(name, sent) == ours
            assert llama_prompt_ids(post, sent) == tokenizer.encode(ours, start=False)
    assert system not in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink"])
def test_llama_server_writes_tools_and_thinks_only_as_training_did(name, tmp_path):
    files = byte_level_files(template=published_template(name), start=True)
    formats.export(small_model(files), tmp_path, "gguf")
    tokenizer, messages = Tokenizer(files), random_chat(4, with_tools=True)
    messages = [each | {"reasoning_content": each.get("thinking", "")} for each in messages]
    assert any("tool_calls" in each for each in messages)
    ours = tokenizer.chat_template.render(messages, TOOLS, open_reply=True)
    with llama_server(tmp_path) as post:
        theirs = llama_prompt_ids(post, messages, TOOLS)
    assert tokenizer.decode(theirs, keep_special=True) == ours


@pytest.mark.slow
def test_a_tuned_model_thinks_calls_a_tool_and_reads_its_result(ollama, tmp_path):
    tools, system = [{"type": "function", "function": CLOCK}], {"role": "system", "content": "Be brief."}
    call = {"type": "function", "function": {"name": "clock", "arguments": {}}}

    def chat(question):
        return [
            system,
            {"role": "user", "content": question},
            {"role": "assistant", "content": "", "reasoning_content": "I must look.", "tool_calls": [call]},
            {"role": "tool", "content": "12"},
            {"role": "assistant", "content": "It is noon.", "reasoning_content": "So late."},
        ]

    files = byte_level_files(template=published_template("qwen3"))
    data = [{"messages": chat(f"Time {number}?"), "tools": tools} for number in range(20)]
    model = small_model(
        files, hidden_size=64, intermediate_size=128, head_dim=16, max_position_embeddings=1024
    )
    options = {"lora_rank": 0, "lr": 0.01, "steps": 150, "batch_size": 1, "sample_tokens": 0, "quiet": True}
    ane_train.finetune(model, data, out=tmp_path / "run", device="emulator", **options)
    formats.export(ane_train.load(tmp_path / "run"), tmp_path / "tuned", "gguf", quantize="int8")
    ollama.create("tuned", tmp_path / "tuned")
    tokenizer, messages = Tokenizer(files), chat("Time 7?")[1:2]
    for index, thought, content in ((2, "I must look.", ""), (4, "So late.", "It is noon.")):
        result = ollama.chat("tuned", messages, 120, tools=tools)
        trained = tokenizer.chat_template.render(chat("Time 7?")[:index], tools, open_reply=True)
        assert ollama.prompt("tuned", messages, tools=tools) == trained
        reply = result["message"]
        assert (reply["thinking"].strip(), reply["content"]) == (thought, content)
        assert [each["function"]["name"] for each in reply.get("tool_calls", ())] == (
            [] if content else ["clock"]
        )
        messages += [reply, {"role": "tool", "content": "12"}]


def llama2_files(template, marks=()):
    """Llama 2's tokenizer as transformers applies it. Phi-3 adds marks that swallow white space."""
    files = formats.read_tokenizer(real_file("llama2-tokenizer.model"))
    description = json.loads(files["tokenizer.json"])
    for number, mark in enumerate(marks):
        description["added_tokens"].append(
            description["added_tokens"][0] | {"id": 32000 + number, "content": mark}
        )
    for token in description["added_tokens"] if marks else ():
        token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "bos_token": "<s>", "eos_token": "</s>"}
    return as_files(
        tokenizer=description, tokenizer_config=settings | {"chat_template": published_template(template)}
    )


@pytest.mark.parametrize("name", ["tinyllama", "mistral", "phi3"])
def test_llama_2s_tokenizer_gives_a_chat_the_ids_of_training(name, ollama, tmp_path):
    marks = ["<|endoftext|>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>"] if name == "phi3" else []
    tokenizer = Tokenizer(files := llama2_files(name, marks))
    model = created(ollama, small_model(files, 32064), tmp_path)
    with llama_server(tmp_path) as post:
        for messages in ([{"role": "user", "content": "Hi"}], chat_of("system", "user", "assistant", "user")):
            ours = tokenizer.encode(tokenizer.chat_template.render(messages, open_reply=True), start=False)
            assert llama_prompt_ids(post, messages) == ours
            assert llama_ids(tmp_path, ollama.prompt(model, messages)) == ours
            assert ollama.chat(model, messages)["prompt_eval_count"] == len(ours)


@pytest.mark.parametrize("thinks", [False, True])
def test_ollama_writes_gemma_4s_own_format_so_another_is_refused(thinks, ollama, tmp_path):
    model = load_reference(random_reference("gemma4_text"), tmp_path / "model")
    model.tokenizer_files = byte_level_files()
    with (
        allowing("other-tokens"),
        pytest.raises(Error, match=r"Gemma 4's own chat format.* allow=.no-template."),
    ):
        formats.export(model, tmp_path / "out", "gguf")
    tokenizer = Tokenizer(byte_level_files(template=published_template("gemma4")))
    tokenizer = tokenizer.with_template_args({}, {"enable_thinking": True} if thinks else {})
    model.tokenizer_files, model.lineage.system_prompt = tokenizer.files, "Be brief."
    with allowing("other-tokens"):
        name = created(ollama, model, tmp_path / f"out{thinks}")
    messages = chat_of("user", "assistant", "user")
    ours = tokenizer.chat_template.render(
        [{"role": "system", "content": "Be brief."}, *messages], open_reply=True
    )
    assert ollama.prompt(name, messages).removeprefix("<bos>") == ours.removeprefix("<|begin|>")


def test_ollama_stops_at_the_end_of_a_turn_and_takes_the_sampling_settings(ollama, tmp_path):
    files = byte_level_files(template=CHATML.replace("<|im_end|>", "<|begin|>"))
    files |= as_files(generation_config={"do_sample": True, "temperature": 0.25, "top_k": 7})
    name = created(ollama, always_saying(small_model(files), 3), tmp_path)
    result = ollama.chat(name, chat_of("user"), 5)
    assert (result["message"]["content"], result["done_reason"]) == ("", "stop")
    shown = ollama.show(name)["parameters"]
    settings = {tuple(line.split()) for line in shown.splitlines()}
    assert settings >= {("temperature", "0.25"), ("top_k", "7"), ("repeat_penalty", "1")}


def test_a_model_with_no_template_continues_the_text(ollama, tmp_path):
    name = created(ollama, small_model(byte_level_files(template=None)), tmp_path)
    shown = ollama.chat(name, chat_of("user"), _debug_render_only=True)
    assert shown["_debug_info"]["rendered_template"] == "Message 0, é"


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ loop.index }}: {{ m.content }}{% endfor %}",
        "{{ messages[-1].content }}",
        CHATML + "{{ '!' if messages | length > 4 }}",
    ],
)
def test_what_cannot_be_translated_stops_the_export(template, tmp_path):
    model = small_model(byte_level_files(template=template))
    with pytest.raises(Error, match='allow="no-template"'):
        formats.export(model, tmp_path, "gguf")
    formats.export(model, tmp_path, "gguf", allow="no-template")
    assert "TEMPLATE" not in (tmp_path / "Modelfile").read_text()


def test_tools_that_cannot_be_translated_stop_the_export_too(tmp_path):
    model = small_model(byte_level_files(template=published_template("qwen3_coder")))
    with pytest.raises(Error, match=r"tools in a notation of its own\. Ollama then refuses tools"):
        formats.export(model, tmp_path, "gguf")
    formats.export(model, tmp_path, "gguf", allow="no-template")
    assert ".Messages" in (text := (tmp_path / "Modelfile").read_text()) and ".Tools" not in text


def test_a_template_that_takes_no_system_message_is_translated(tmp_path, caplog):
    template = "{{ raise_exception('no') if messages[0].role == 'system' }}" + CHATML
    formats.export(small_model(byte_level_files(template=template)), tmp_path, "gguf")
    assert "takes no system message" in caplog.text
    assert "TEMPLATE" in (tmp_path / "Modelfile").read_text()
