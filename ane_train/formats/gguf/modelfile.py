"""The Modelfile from which `ollama create` makes a model: its chat format, stop tokens and sampling."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from ane_train.formats.gguf import go_template
from ane_train.formats.gguf.chat_format import START, ChatFormat, read_format
from ane_train.formats.gguf.served_chat import ServedChat
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.tokenizer.tokenizer import Tokenizer

FILE_NAME = "Modelfile"

_GEMMA4_CHAT = "<|turn>user\nq<turn|>\n<|turn>model\na<turn|>\n<|turn>user\nq<turn|>\n<|turn>model\n"


def text(model_file: str, architecture: str, chat: ServedChat, sampling: Mapping[str, float]) -> str:
    tokenizer, system = chat.tokenizer, chat.system_prompt
    lines = [f"FROM ./{model_file}"]
    if system and _can_be_quoted(system):
        lines.append(f'SYSTEM """{system}"""')
        chat = replace(chat, system_prompt=None)
    lines += _for_gemma4(chat) if architecture == "gemma4" else _template_lines(chat)
    stops = [tokenizer.decode([token], keep_special=True) for token in sorted(tokenizer.stop_ids)]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    # Ollama penalises repeats unless it is told not to.
    for name, value in ({"repetition_penalty": 1.0} | dict(sampling)).items():
        lines.append(f"PARAMETER {name.replace('repetition', 'repeat')} {value}")
    return "\n".join(lines) + "\n"


def _can_be_quoted(text: str) -> bool:
    """Says whether a Modelfile keeps this text as it is. It has no escapes."""
    return '"""' not in f'"{text}"' and not text.endswith('"') and text.replace("\n", "").isprintable()


def _template_lines(chat: ServedChat) -> list[str]:
    if not chat.tokenizer.has_chat_template:
        return ['TEMPLATE """{{ .Prompt }}"""']
    try:
        return _translated(chat, with_tools=True)
    except Error as error:
        cause = str(error)
    try:
        lines, fate = _translated(chat, with_tools=False), "Ollama then refuses tools"
    except Error as error:
        lines, fate, cause = [], "The Modelfile then has no TEMPLATE, and Ollama guesses one", str(error)
    stop_unless_allowed(
        "no-template",
        f"the chat template cannot be translated for Ollama: {cause}. {fate}. llama.cpp and LM Studio use "
        "the model's own",
    )
    return lines


def _translated(chat: ServedChat, with_tools: bool) -> list[str]:
    tokenizer = chat.tokenizer
    spelled = "".join([*tokenizer.template_sources.values(), *_plain_added_tokens(tokenizer)])
    format = read_format(tokenizer.data_template, spelled, with_tools)
    for texts in format.before.values():
        for case, opening in texts.items():
            if case.after == START and opening is not None:
                texts[case] = chat.served(opening)
    call_tag, parser = _reader_of_calls(format)
    if format.folds_system:
        logging.getLogger("ane_train").warning(
            "The chat template takes no system message, so the Modelfile puts it at the start of the first "
            "question."
        )
    template = go_template.text(format, chat.system_prompt, call_tag)
    return [f'TEMPLATE """{template}"""', *([f"PARSER {parser}"] if parser else [])]


def _plain_added_tokens(tokenizer: Tokenizer) -> list[str]:
    """Gives those that replies show. The tags of thoughts are among them if `--add-tokens` named them."""
    return [text for text in tokenizer.added_tokens.values() if text not in tokenizer.control_tokens]


def _reader_of_calls(format: ChatFormat) -> tuple[str | None, str | None]:
    """Gives the tag at which Ollama looks for a call in JSON, or else its parser for another notation."""
    if not format.call:
        return None, None
    opening, before_arguments = format.call
    if "<function=" in opening:
        return None, "qwen3.5" if format.opens_thought else "qwen3-coder"
    if "<|tool_call_start|>" in opening:
        return None, "lfm2-thinking" if format.opens_thought else "lfm2"
    if "<function_calls>" in opening and "(" in before_arguments:
        return None, "olmo3"
    tag = opening.partition("{")[0].strip()
    if not before_arguments.endswith('{"') or not _can_be_quoted(tag):
        raise Error("Ollama has no parser for its tool calls")
    return tag or None, None


def _for_gemma4(chat: ServedChat) -> list[str]:
    """Ollama takes no template for this architecture. Its own is Gemma 4's, with thinking on or off."""
    tokenizer, turns = chat.tokenizer, (("user", "q"), ("assistant", "a"), ("user", "q"))
    messages = [{"role": role, "content": content} for role, content in turns]
    prompt = tokenizer.data_template.render(messages, open_reply=True) if tokenizer.has_chat_template else ""
    problem = (
        "Ollama writes Gemma 4's own chat format for any such model, and this one was trained on another"
    )
    if chat.system_prompt:
        problem = "a Modelfile cannot quote this model's system prompt, so Ollama needs it in each chat"
    if chat.system_prompt or _GEMMA4_CHAT not in prompt:
        stop_unless_allowed("no-template", f"{problem}. llama.cpp and LM Studio follow the file")
    return [] if "<|think|>" in prompt else ["PARSER gemma4-no-thinking"]
