"""Tokenises a pooled head's texts, as the programs that load its export will."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ane_train.data.pooled.labels import Label, in_order, label_key
from ane_train.data.pooled.records import PooledRecord, Text, words_of
from ane_train.data.pooled.table import TextTable, bounds_of
from ane_train.data.records.keys import key_of_words
from ane_train.data.records.kinds import Chat, Completion
from ane_train.data.tokens.examples import as_chat
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase
from ane_train.support.wording import counted
from ane_train.tokenizer.tokenizer import Tokenizer
from ane_train.tokenizer.whole_texts import TextRules, WholeText, encode_whole

RECORDS_AT_ONCE = 2048


@dataclass(frozen=True)
class Reader:
    """What a model's texts are tokenised with. `limit` says in words why none may pass `longest` tokens."""

    tokenizer: Tokenizer
    is_causal: bool
    vocab_size: int
    longest: int
    limit: str

    def table(
        self, records: Sequence[PooledRecord], labels: Sequence[Label], loss: str, kind: str
    ) -> TextTable:
        ids, types, too_long = list[np.ndarray](), list[np.ndarray](), dict[str, int]()
        phase = Phase("Tokenising", len(records), "records")
        for first in range(0, len(records), RECORDS_AT_ONCE):
            for record, whole in self._encoded(records[first : first + RECORDS_AT_ONCE], loss):
                if not whole.ids:
                    raise Error(f"{record.place}: the text is empty, and this model has no answer for that")
                if max(whole.ids) >= self.vocab_size:
                    raise Error(
                        f"{record.place}: the token {max(whole.ids)} is outside the model's vocabulary of "
                        f"{self.vocab_size:,}; is the tokenizer this model's own?"
                    )
                if whole.length > self.longest:
                    too_long.setdefault(record.place, whole.length)
                ids.append(np.array(whole.ids, np.int32))
                types.append(np.array(whole.types, np.uint8))
            phase.reach(min(first + RECORDS_AT_ONCE, len(records)))
        if too_long:
            place, length = next(iter(too_long.items()))
            stop_unless_allowed(
                "truncation",
                f"{counted(len(too_long), 'record')} would lose the end of a text, which may have only "
                f"{self.longest:,} tokens, {self.limit} ({place} has {length:,})",
            )
        classes = [label if isinstance(label, tuple) else () for label in labels]
        names = in_order(name for each in classes for name in each)
        index_of = {name: index for index, name in enumerate(names)}
        return TextTable(
            loss,
            kind,
            (label_key(records[0]),) if kind == "number" else names,
            has_pairs=len(words_of(records[0].texts[0])) > 1,
            ids=np.concatenate(ids),
            types=np.concatenate(types),
            token_bounds=bounds_of([len(each) for each in ids]),
            text_keys=np.array([_key(text) for record in records for text in record.texts], np.int64),
            text_bounds=bounds_of([len(record.texts) for record in records]),
            content_keys=np.array([content_key(record) for record in records], np.int64),
            group_keys=np.array([key_of_words(words_of(each.texts[0])[0]) for each in records], np.int64),
            numbers=np.array([label if isinstance(label, float) else 0.0 for label in labels]),
            class_ids=np.array([index_of[name] for each in classes for name in each], np.int32),
            class_bounds=bounds_of([len(each) for each in classes]),
        )

    def _encoded(
        self, records: Sequence[PooledRecord], loss: str
    ) -> Iterator[tuple[PooledRecord, WholeText]]:
        texts = [(record, text) for record in records for text in self._prompted(record, loss)]
        plain = [_plain(text) for _, text in texts if not self._is_written_out(text)]
        encoded = iter(encode_whole(self.tokenizer, plain, self.longest))
        for record, text in texts:
            if not self._is_written_out(text):
                yield record, next(encoded)
                continue
            assert isinstance(text, Completion | Chat)
            try:
                ids = self._exchange(text)
            except Error as error:
                raise Error(f"{record.place}: {error}") from None
            yield record, WholeText(ids[: self.longest], [0] * min(len(ids), self.longest), len(ids))

    def _prompted(self, record: PooledRecord, loss: str) -> Sequence[Text]:
        """Puts an embedding model's prompts before its texts. The anchor is the query."""
        if loss != "contrastive":
            return record.texts
        anchor, *others = record.texts
        query, document = self._prompts
        return [f"{query}{anchor}", *(f"{document}{text}" for text in others)]

    @cached_property
    def _prompts(self) -> tuple[str, str]:
        rules = TextRules.of(self.tokenizer)
        return rules.prompt("query") or rules.prompt(), rules.prompt("document") or rules.prompt()

    def _is_written_out(self, text: Text) -> bool:
        """Says whether it is read as a conversation. An encoder takes a prompt and a reply as a pair."""
        return self.is_causal and isinstance(text, Completion | Chat)

    def _exchange(self, record: Completion | Chat) -> list[int]:
        """Gives the ids that TRL's RewardTrainer does: all that the template writes, or else an end token."""
        tokenizer = self.tokenizer
        if isinstance(record, Completion) and not tokenizer.has_chat_template:
            end = [] if tokenizer.end_id is None else [tokenizer.end_id]
            return tokenizer.encode_started("".join(words_of(record))) + end
        chat = as_chat(record)
        template = tokenizer.data_template.with_args(chat.template_args)
        return tokenizer.encode(template.render(chat.messages, chat.tools), start=False)


def content_key(record: PooledRecord) -> int:
    """Hashes what a record asks. Its label and its negatives make no difference."""
    return key_of_words(" \0 ".join(part for text in record.texts[:2] for part in words_of(text)))


def _key(text: Text) -> int:
    return key_of_words(" \0 ".join(words_of(text)))


def _plain(text: Text) -> str | tuple[str, str]:
    first, *second = words_of(text)
    return (first, second[0]) if second else first
