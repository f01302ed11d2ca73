"""Words the scores of classes, of numbers and of search for `eval`."""

from __future__ import annotations

from collections.abc import Iterator

from ane_train.runs.scoring.scores import Scores
from ane_train.support.terminal import one_line, table
from ane_train.support.wording import counted

CONFUSIONS_SHOWN = 8
COLUMNS = {
    "accuracy": ("accuracy", ".1%"),
    "macro_f1": ("macro F1", ".3f"),
    "micro_f1": ("micro F1", ".3f"),
    "mean_error": ("mean error", ",.4g"),
    "pearson": ("Pearson", ".3f"),
    "spearman": ("Spearman", ".3f"),
    "recall_at_1": ("recall at 1", ".1%"),
    "recall_at_10": ("recall at 10", ".1%"),
    "mrr_at_10": ("MRR at 10", ".3f"),
}


def score_lines(result: Scores) -> Iterator[str]:
    """Gives each class's scores and the commonest confusions, and last the scores of the whole."""
    if classes := result.get("classes"):
        rows = [
            [
                one_line(name),
                *(f"{own[key]:.3f}" for key in ("precision", "recall", "f1")),
                f"{own['examples']:,}",
            ]
            for name, own in classes.items()
        ]
        yield from table(["class", "precision", "recall", "F1", "examples"], rows)
    if confusions := result.get("confusions"):
        yield "commonest confusions"
        for each in confusions[:CONFUSIONS_SHOWN]:
            taken = "got no class" if each["predicted"] is None else f"taken for {each['predicted']}"
            yield f"  {each['count']:>4,}  {each['expected']} {taken}"
    shown = (key for key in COLUMNS if result.get(key) is not None)
    if figures := [f"{COLUMNS[key][0]} {result[key]:{COLUMNS[key][1]}}" for key in shown]:
        size = counted(result["examples"], "example")
        if "documents" in result:
            size = f"{counted(result['queries'], 'anchor')}, among {counted(result['documents'], 'text')}"
        yield f"{'  '.join(figures)}  over {size}"
