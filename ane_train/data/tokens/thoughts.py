"""Finds a reply's thought, and fits the reply to a prompt that has begun or ended one."""

import re

from ane_train.tokenizer.templates import ChatTemplate, Message
from ane_train.tokenizer.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"
_CHANNEL, _END_CHANNEL = "<|channel>thought", "<channel|>"  # As Gemma 4 spells them.
_THINKING_SWITCH = "<|think|>"  # In Gemma 4's system turn.


def thought_of(message: Message) -> str:
    """Gives the message's thought, from its own key or from the start of the content."""
    inline = message["content"].rpartition(END_THINK)[0].replace(THINK, "", 1)
    return str(message.get("reasoning_content") or inline).strip()


def is_thought_lost(message: Message, reply: str) -> bool:
    """Says whether the message has a thought that `reply` lacks, even if the answer has the same words."""
    thought, answer = thought_of(message), str(message["content"]).rpartition(END_THINK)[2]
    return bool(thought) and reply.count(thought) <= answer.count(thought)


def needs_thinking(template: ChatTemplate, message: Message) -> bool:
    """Says whether the message has a thought that the template asks for only with `enable_thinking`."""
    if not thought_of(message) or template.with_thinking is template:
        return False
    return bool(message.get("reasoning_content")) or template.reads_think_tags


def fit_to_prompt(prompt: str, reply: str, message: Message) -> str:
    """Gives the reply as it must follow a generation prompt that opens a thought, or that closes it too."""
    ending = prompt.rstrip()
    if ending.endswith(END_THINK) and END_THINK in reply:
        return reply.partition(END_THINK)[2].lstrip("\n")
    if ending.endswith(_CHANNEL) and _END_CHANNEL not in reply:
        thought = thought_of(message) if message.get("reasoning_content") else ""
        return (f"{thought}\n" if thought else "") + _END_CHANNEL + reply
    if _THINKING_SWITCH in prompt and message.get("reasoning_content") and _END_CHANNEL not in reply:
        # Gemma 4's earlier templates write a thought only before a tool call, but the model writes one here.
        return f"{_CHANNEL}\n{thought_of(message)}\n{_END_CHANNEL}{reply}"
    if not ending.endswith(THINK):
        return reply
    if END_THINK in reply:
        return re.sub(rf"\A\s*{THINK}\n*", "", reply)
    return f"{thought_of(message)}\n{END_THINK}\n\n" + reply.lstrip("\n")


def may_think(tokenizer: Tokenizer) -> bool:
    """Says whether the model's replies may begin with a thought."""
    spelled = "".join([*tokenizer.added_tokens.values(), *tokenizer.template_sources.values()])
    return END_THINK in spelled or _END_CHANNEL in spelled
