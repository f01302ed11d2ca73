"""Prints the table of modelled speeds in docs/internals/cost-model.md. It runs no model."""

from __future__ import annotations

import os

from random_checkpoints import SHAPES

from ane_train.autotune.cost import CostModel
from ane_train.autotune.forecast import Forecaster
from ane_train.autotune.memory import LIMIT_VARIABLE, OWN_SHARE, Budget
from ane_train.cli.inspect import units_of
from ane_train.formats.hf.config import parse_config
from ane_train.formats.hf.quantized_config import Quantization, Storage
from ane_train.options import Options
from ane_train.runs.settings.settling import RANK
from ane_train.runs.showing.lines import token_rate

MEMORY = 16 << 30
CHIPS = ("m1", "m4", "m4-pro", "m4-max", "m5")
MODELS = {"1B": "Llama-3.2-1B", "8B": "Llama-3.1-8B"}
BATCHES = {"short chats": (1, 256), "long rows": (4, 512)}
"""Rows and their tokens. The first is what `finetune` chooses for 200 chats of about 60 tokens."""
SHARED_CHATS = {"batch_size": 2, "seq_len": 128, "gpu_share": 0.5}
"""What it chooses for them with `--gpu-share 0.5`."""


def cells(shape: str, rows: int, seq_len: int, chip_name: str) -> tuple[str, str]:
    """Gives the tokens a second of training on each unit and on both, and those of generation."""
    options = Options(lora_rank=RANK, batch_size=rows, seq_len=seq_len, accum=1, pack=True)
    budget = Budget(parse_config(SHAPES[shape]), Storage("bfloat16", Quantization(4), is_mapped=True))
    chip, gpu = units_of(chip_name)
    forecaster = Forecaster(budget, CostModel(chip, budget.bytes_per_weight(options)), gpu)
    shared = options if rows > 1 else options.replace(**SHARED_CHATS)
    units = (forecaster.on_device(options), forecaster.on_gpu(options), forecaster.on_both(shared))
    rates = [each.step.tokens_per_s for each in units if each], forecaster.written_per_s(options)
    training, generation = (" / ".join(token_rate(float(f"{x:.2g}")) for x in each) for each in rates)
    return training, generation


def main() -> None:
    os.environ[LIMIT_VARIABLE] = str(OWN_SHARE * MEMORY / 1e9)
    print(
        f"| | {' | '.join(name.replace('-', ' ').title() for name in CHIPS)} |\n{'|---' * (1 + len(CHIPS))}|"
    )
    for name, shape in MODELS.items():
        for batch, (rows, seq_len) in BATCHES.items():
            training, generation = zip(*(cells(shape, rows, seq_len, chip) for chip in CHIPS), strict=True)
            print(f"| {name}, {batch} | {' | '.join(training)} |", flush=True)
        print(f"| {name}, generation | {' | '.join(generation)} |")


if __name__ == "__main__":
    main()
