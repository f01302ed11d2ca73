"""Finds the token ids on which a teacher and its student can be compared, or refuses the teacher."""

from __future__ import annotations

from ane_train.data import Tokenizer
from ane_train.model import ModelConfig
from ane_train.support import shell
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error


def shared_ids(
    name: str,
    teacher: Tokenizer | None,
    its_config: ModelConfig,
    student: Tokenizer | None,
    config: ModelConfig,
) -> int:
    """Counts the leading ids that both tables have, and that mean the same to both tokenizers.

    The tables may be padded to different sizes, and one tokenizer may have some added tokens more at its end.
    """
    for role, each in ((f"the teacher {name}", its_config), ("the student", config)):
        if each.pooling:
            raise Error(f"--teacher is for two language models, and {role} gives one answer for a whole text")
    teacher_size, student_size = its_config.vocab_size, config.vocab_size
    if not teacher or not student:
        if teacher_size != student_size:
            raise refusal(name, f"it has {teacher_size:,} tokens, and the student has {student_size:,}")
        if student:
            problem = f"the teacher {name} has no tokenizer, so its ids may not mean what the student's do"
            stop_unless_allowed("tokenizer", problem)
        return student_size
    theirs, ours = _tokens_by_id(teacher), _tokens_by_id(student)
    size = min(teacher_size, student_size)
    if not (differing := {number for number, _ in theirs.items() ^ ours.items()}):
        return size
    first = min(differing)
    shorter, longer = (teacher, student) if len(theirs) < len(ours) else (student, teacher)
    if first > max(_tokens_by_id(shorter)) and differing <= longer.added_tokens.keys():
        return min(size, first)
    meanings = (repr(each[first]) if first in each else "no token" for each in (theirs, ours))
    raise refusal(name, "id {:,} is {} to it, and {} to the student".format(first, *meanings))


def refusal(name: str, reason: str) -> Error:
    write = shell.command("generate", "--model", name, "--prompts", "DATA", "--max-tokens", "1024")
    return Error(
        f"the teacher {name} has another vocabulary: {reason}. So their probabilities cannot be compared. "
        f"Have it write the replies with `{write} > replies.jsonl`, and train on that file without --teacher"
    )


def _tokens_by_id(tokenizer: Tokenizer) -> dict[int, str]:
    return {number: token for token, number in tokenizer.backend.get_vocab().items()}
