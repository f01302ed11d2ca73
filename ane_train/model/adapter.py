"""What trains on a frozen model: LoRA, W + (alpha / rank) B A, and chosen rows of the tables of tokens.

The rows are PEFT's trainable tokens. For a table such as `model.embed_tokens.weight`,
`parameters[rows_name(table)]` is [len(token_ids[table]), width], and *replaces* those rows of it. A tied head
reads the stem's table, and so its rows too.

The vocabulary may have grown. `Model.config` then has the new size, while the tables in `Model.parameters`
stay the base's, `added_rows` shorter, so that they are never copied. Each id past their end has a row here.

The layers of a pooled head train whole, as PEFT's `modules_to_save` do. `parameters` holds them under their
own names, and they replace any that the base has.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from ane_train.model.config import LORA_TARGETS, TARGETS, ModelConfig, Shapes
from ane_train.model.experts import EXPERTS, Experts
from ane_train.model.layers import Linear
from ane_train.model.parameters import generator, uniform
from ane_train.model.pooling import Pooling
from ane_train.support.checks import POSITIVE, integer
from ane_train.support.errors import Error

_LARGEST_RANK = 4096


def matrix_names(module: str) -> tuple[str, str]:
    """Gives PEFT's names for the A and the B of a projection."""
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def expert_matrices(down: np.ndarray, up: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Views PEFT's A and B for a stack of experts as [experts, rank, in] and [experts, out, rank]."""
    return down.reshape(count, -1, down.shape[1]), up.reshape(len(up), -1, count).transpose(2, 0, 1)


def rows_name(table: str) -> str:
    """Gives PEFT's name for the trained rows of a table."""
    return f"{table.removesuffix('.weight')}.token_adapter.trainable_tokens_delta"


@dataclass(eq=False)
class Adapter:
    rank: int
    alpha: float
    targets: tuple[str, ...]
    parameters: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    last_layers: int | None = None
    """Only that many layers, counted from the last, are adapted."""
    base_bits: int | None = None
    """The bits that its base is rounded to wherever it is used, if it learnt with `--quantize`."""
    token_ids: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The tokens whose rows it holds, in the order of those rows, by the name of their table."""
    added_rows: int = 0
    """How many more tokens the model has than its base."""
    has_own_head: bool = False
    """Whether the model has another kind of head than its base, whose own is then `base_pooling`."""
    base_pooling: Pooling | None = None

    def __post_init__(self) -> None:
        self.rank = integer(1, _LARGEST_RANK).check("the LoRA rank", self.rank)
        self.alpha = POSITIVE.check("the LoRA alpha", self.alpha)
        self.targets = _in_block_order(self.targets)
        if self.last_layers is not None:
            self.last_layers = integer(1).check("the number of layers to adapt", self.last_layers)
        if self.base_bits not in (None, 4, 8):
            raise Error(f"an adapter's base is rounded to 4 or 8 bits, not {self.base_bits!r:.20}")
        self.token_ids = {table: tuple(ids) for table, ids in self.token_ids.items()}

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def changes_outputs(self) -> bool:
        """Whether the model may compute anything else than its base, as it does not while each B is zero."""
        ups = (each for name, each in self.parameters.items() if ".lora_B." in name)
        is_lora_alone = all(".lora_" in name for name in self.parameters) and not self.has_own_head
        return not is_lora_alone or any(up.any() for up in ups)

    def projections(self, config: ModelConfig) -> dict[str, Linear]:
        """Gives those that it adapts, by the whole names of their modules."""
        network, targets = config.network, config.adapted_projections(self.targets)
        found = {
            network.parameter_name(layer, linear.module): linear
            for layer in range(config.num_hidden_layers)[-(self.last_layers or 0) :]
            for linear in network.linears(layer)
            if linear.name in targets
        }
        if not found and not self.experts(config):
            raise Error(
                f"none of the last {self.last_layers} layers has {' or '.join(targets)} for LoRA to adapt"
            )
        return found

    def experts(self, config: ModelConfig) -> dict[int, Experts]:
        """Gives the routed experts that it adapts, by layer."""
        layers = (
            range(config.num_hidden_layers)[-(self.last_layers or 0) :] if EXPERTS in self.targets else ()
        )
        return {layer: node for layer, node in config.network.experts.items() if layer in layers}

    def matrix_shapes(self, config: ModelConfig) -> dict[str, tuple[tuple[int, int], tuple[int, int]]]:
        """Gives the shapes of each module's A and B."""
        sizes = {module: (1, *linear.shape) for module, linear in self.projections(config).items()}
        for layer, node in self.experts(config).items():
            for stack, module in node.adapter_modules.items():
                sizes[config.network.parameter_name(layer, module)] = node.stacks[stack]
        return {
            module: ((count * self.rank, inputs), (outputs, count * self.rank))
            for module, (count, outputs, inputs) in sizes.items()
        }

    def paths(self, config: ModelConfig) -> list[str]:
        """Gives the paths that those projections have in their layers."""
        return list(dict.fromkeys(linear.module for linear in self.projections(config).values()))

    def parameter_shapes(self, config: ModelConfig) -> Shapes:
        """Gives the tensors that train in a model with this adapter. All others are frozen."""
        shapes: Shapes = {}
        for module, both in self.matrix_shapes(config).items():
            shapes.update(zip(matrix_names(module), both, strict=True))
        tables = config.parameter_shapes() if self.token_ids else {}
        for table in filter(self.token_ids.__contains__, config.network.token_tables):
            shapes[rows_name(table)] = (len(self.token_ids[table]), tables[table][1])
        return shapes | {name: each.shape for name, each in config.network.head_parameters().items()}

    def base_config(self, config: ModelConfig) -> ModelConfig:
        """Gives the configuration of the frozen weights under a model that has this adapter and `config`."""
        if self.has_own_head:
            config = replace(config, pooling=self.base_pooling)
        return replace(config, vocab_size=config.vocab_size - self.added_rows) if self.added_rows else config

    def check_token_ids(self, config: ModelConfig) -> None:
        """Refuses ids that are no tokens of the model, and a new token that lacks a row."""
        size, tables = config.vocab_size, config.network.token_tables
        for table in {*tables, *self.token_ids}:
            ids = self.token_ids.get(table, ())
            if table not in tables or len({each for each in ids if 0 <= each < size}) < len(ids):
                raise Error(f"the adapter's rows of {table} must be those of different tokens below {size:,}")
            if lacking := set(range(size - self.added_rows, size)).difference(ids):
                raise Error(f"the adapter has no row of {table} for the new token {min(lacking):,}")

    def initialise(self, config: ModelConfig, seed: int) -> None:
        """Draws A as PEFT does. B is zero, so the model's outputs start unchanged."""
        random, shapes = generator(seed), self.parameter_shapes(config)
        for down, up in map(matrix_names, self.matrix_shapes(config)):
            self.parameters[down] = uniform(random, shapes[down], 1 / math.sqrt(shapes[down][1]))
            self.parameters[up] = np.zeros(shapes[up], np.float32)

    def adapts(self, name: str) -> bool:
        """Says whether it has an A and a B for the weight `name`."""
        return matrix_names(name.removesuffix(".weight"))[0] in self.parameters

    def change_to(self, name: str, rows: slice = slice(None)) -> np.ndarray | None:
        """Gives what it adds to these rows of the weight `name`, as [out, in], or None if it adds nothing."""
        down, up = map(self.parameters.get, matrix_names(name.removesuffix(".weight")))
        if down is None or up is None:
            return None
        return (self.scale * np.asarray(up[rows], np.float32)) @ np.asarray(down, np.float32)

    def change_to_experts(self, module: str, experts: slice = slice(None)) -> np.ndarray | None:
        """Gives what it adds to some experts of the stack whose adapter is in `module`, or None."""
        down, up = map(self.parameters.get, matrix_names(module))
        if down is None or up is None:
            return None
        down, up = expert_matrices(
            np.asarray(down, np.float32), np.asarray(up, np.float32), len(down) // self.rank
        )
        return (self.scale * up[experts]) @ down[experts]


def _in_block_order(targets: Iterable[str]) -> tuple[str, ...]:
    chosen = [targets] if isinstance(targets, str) else list(targets)
    choices = ", ".join(LORA_TARGETS)
    if not chosen:
        raise Error(f"LoRA needs at least one target among {choices}")
    try:
        return tuple(TARGETS.convert(chosen))
    except ValueError as wrong:
        raise Error(f"LoRA cannot target {wrong.args[0]!r:.80}; the targets are {choices}") from None
