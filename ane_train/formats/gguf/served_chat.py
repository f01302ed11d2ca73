"""What makes llama.cpp and Ollama begin a chat as training did."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ane_train.support.errors import Error
from ane_train.tokenizer.scored_pieces import WORD_START
from ane_train.tokenizer.template_args import THINKING
from ane_train.tokenizer.templates import ANY_QUESTION
from ane_train.tokenizer.tokenizer import Tokenizer

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})


@dataclass(frozen=True)
class ServedChat:
    """`system_prompt` is for each chat that has none."""

    tokenizer: Tokenizer
    system_prompt: str | None = None

    @cached_property
    def adds_start(self) -> bool:
        """Whether the programs should add the start token. They then leave out the template's own."""
        if not self.tokenizer.start_ids:
            return False
        return self._opening is None or self._opening.startswith(self._start)

    @cached_property
    def spaces_only_the_start(self) -> bool:
        """Whether a chat's text gets a space at its start and none after special tokens, as in Llama 2.

        llama.cpp adds one at all those places or at none. So it is told none, and the template has the space.
        """
        splitter = self.tokenizer.backend.pre_tokenizer
        return self._opening is not None and getattr(splitter, "prepend_scheme", None) == "first"

    def served(self, opening: str) -> str:
        """Gives the start of a chat's text as Ollama's template must write it."""
        return opening.removeprefix(self._start) if self.adds_start else self._space + opening

    def templates(self) -> dict[str, str]:
        """Gives the chat templates for the GGUF file. Its first lines set what the programs would not."""
        statements = []
        if self.system_prompt:
            turn = f'{{"role": "system", "content": "{self.system_prompt.translate(_ESCAPES)}"}}'
            lacks = 'messages and messages[0]["role"] not in ("system", "developer")'
            statements.append(f"{{% if {lacks} %}}{{% set messages = [{turn}] + messages %}}{{% endif %}}")
        if self._thinks_only_if_asked():  # llama-server asks, unless it is told not to.
            statements.append(f"{{% set {THINKING} = false %}}")
        if self._space:
            statements.append("{% if true %}{{ ' ' }}{% endif %}")
        first_lines = "".join(f"{each}\n" for each in statements)
        return {name: first_lines + source for name, source in self.tokenizer.template_sources.items()}

    @cached_property
    def _opening(self) -> str | None:
        try:
            return self.tokenizer.data_template.render([ANY_QUESTION], open_reply=True)
        except Error:  # It has no template, or one that the Modelfile will be refused for.
            return None

    @cached_property
    def _start(self) -> str:
        return self.tokenizer.decode(self.tokenizer.start_ids, keep_special=True)

    @cached_property
    def _space(self) -> str:
        if not self._opening or not self.spaces_only_the_start:
            return ""
        spaced = (" ", WORD_START, *self.tokenizer.added_tokens.values())
        return "" if self._opening.startswith(spaced) else " "

    def _thinks_only_if_asked(self) -> bool:
        if self._opening is None:
            return False
        return self.tokenizer.data_template.with_thinking is not self.tokenizer.data_template
