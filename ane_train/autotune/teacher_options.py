"""How a teacher runs: forward only, on its student's unit, with its weights as they are stored."""

from __future__ import annotations

from ane_train.autotune.split import is_on_gpu
from ane_train.options import Options

WIDE_PASS = 1024
"""From this many tokens a pass, the device hides the expansion of streamed weights even with one set."""


def most_teacher_rows(student: Options) -> int:
    """Gives the rows of a pass over fixed replies."""
    return max(1, WIDE_PASS // student.seq_len)


def teacher_options(student: Options, rows: int) -> Options:
    """Its first batch tells it whether the rows are packed."""
    options = Options(batch_size=rows, seq_len=student.seq_len, quantize=student.teacher_quantize)
    if is_on_gpu(student):
        return options.replace(device="gpu")
    shared = ("device", "chip", "arithmetic", "avoid", "compile_budget")
    return options.replace(
        **{name: getattr(student, name) for name in shared},
        # What the student has had to fall back on, the teacher takes too. It settles the rest for itself.
        plan="classic" if student.plan == "classic" else "auto",
        activation="sigmoid" if student.activation == "sigmoid" else "auto",
        weights="streamed",
        classifier_share=0.0,
    )
