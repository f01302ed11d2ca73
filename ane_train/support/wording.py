"""Words messages for the user: safe text for a terminal, counts, short lists and suggestions."""

import difflib
import logging
import re
from collections.abc import Iterable, Sequence

from ane_train.support.flag_words import for_reader

# Controls but for tab and newline, the marks that reorder or break a line, and halves of surrogate pairs.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with each character that a terminal would act on spelled out, as in \\x1b."""
    return UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def spell_out(record: logging.LogRecord) -> bool:
    """A filter for the package's log, so that it is harmless whichever handler shows it."""
    record.msg, record.args = for_reader(printable(record.getMessage())), None
    return True


def counted(number: int, unit: str) -> str:
    return f"{number:,} {unit}{'' if number == 1 else 's'}"


def summarise(names: Sequence[object], shown: int = 3) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(str, names[:shown])) + more


_THEIR_NAMES = {
    "accum": "grad_accumulation_steps gradient_accumulation_steps",
    "adapter": "resume_adapter_file adapter_path",
    "batch_size": "per_device_train_batch_size per_device_eval_batch_size train_batch_size",
    "clip": "max_grad_norm",
    "columns": "dataset_text_field prompt_feature completion_feature text_feature",
    "data": "dataset dataset_name train_dataset hf_dataset",
    "epochs": "num_train_epochs num_epochs",
    "eval_batches": "val_batches test_batches",
    "eval_data": "valid validation valid_data val_data eval_dataset dataset_test_split",
    "eval_every": "steps_per_eval eval_steps",
    "group_size": "num_generations",
    "keep_checkpoints": "save_total_limit",
    "lora_alpha": "alpha scale",
    "lora_layers": "num_layers layers_to_transform",
    "lora_rank": "r rank lora_r use_peft fine_tune_type",
    "lora_targets": "target_modules lora_target_modules",
    "loss": "loss_type",
    "lr": "learning_rate",
    "mask_prompt": "completion_only_loss assistant_only_loss",
    "max_tokens": "max_new_tokens max_completion_length",
    "model": "model_name model_name_or_path",
    "on_policy": "lmbda",
    "optimizer": "optim",
    "out": "output_dir adapter_path",
    "pack": "packing",
    "patience": "early_stopping_patience",
    "quantize": "load_in_4bit load_in_8bit q_bits",
    "recompute": "grad_checkpoint gradient_checkpointing",
    "resume": "resume_from_checkpoint",
    "reward": "reward_funcs",
    "save_every": "save_steps",
    "schedule": "lr_schedule lr_scheduler lr_scheduler_type",
    "seq_len": "max_seq_length max_length block_size",
    "steps": "iters max_steps",
    "system": "system_prompt",
    "teacher": "teacher_model teacher_model_name_or_path",
    "temperature": "temp",
    "to": "save_path",
    "warmup": "warmup_steps warmup_ratio",
}
"""What mlx-lm, TRL, transformers and PEFT call our options."""

_LEAST_LIKENESS = 0.75


def suggestion(word: str, candidates: Iterable[str]) -> str:
    """Gives the end of a message about a misspelt word, which is empty if nothing is like it."""
    known = list(candidates)
    close = [name for name in _our_names(word) if name in known]
    if not close:
        # The dashes that all flags share would make --valid look like --avoid.
        bare = {name.lstrip("-"): name for name in known}
        alike = difflib.get_close_matches(word.lower().lstrip("-"), bare, n=1, cutoff=_LEAST_LIKENESS)
        close = [bare[name] for name in alike]
    return f"; did you mean {' or '.join(close)}?" if close else ""


def _our_names(word: str) -> list[str]:
    """Gives our names for another program's flag or keyword, spelled as that is."""
    name = word.removeprefix("--").replace("-", "_")
    ours = [own for own, theirs in _THEIR_NAMES.items() if name in theirs.split()]
    return [f"--{own.replace('_', '-')}" for own in ours] if word.startswith("--") else ours
