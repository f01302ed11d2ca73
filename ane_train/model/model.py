"""A model: its configuration, weights, tokenizer files and adapter."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ane_train.model.adapter import Adapter, rows_name
from ane_train.model.config import EVERY_PROJECTION, ModelConfig
from ane_train.model.lineage import Lineage
from ane_train.model.parameters import FlatParameters, check_shapes, initial_parameters, shapes_of
from ane_train.model.provenance import Provenance
from ane_train.model.quantized import (
    Weight,
    expand,
    is_quantized,
    quantize_parameter,
    quantize_parameters,
    sample_rows,
)
from ane_train.model.towers import Towers
from ane_train.support.errors import Error


@dataclass(eq=False, repr=False)
class Model:
    """Weights have transformers' names and shapes, and keep their stored dtype until they are trained."""

    config: ModelConfig
    parameters: dict[str, Weight]
    name: str = "model"
    pretrained: bool = False
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)
    adapter: Adapter | None = None
    # The hub id or transformers folder that the weights came from; an exported adapter points to it.
    origin: str | None = None
    # Whoever changes weights adds 1, so that staged copies are refreshed.
    revision: int = 0
    provenance: Provenance | None = field(default=None, kw_only=True)
    # What its checkpoint held beside it, for images or sound.
    towers: Towers | None = None
    # Of the `finetune` that gave this model: each step's metrics, and the closing report.
    history: list[dict[str, Any]] = field(default_factory=list, init=False)
    report: dict[str, Any] = field(default_factory=dict, init=False)
    lineage: Lineage = field(default_factory=Lineage, init=False)
    _adapter_updates: int = field(default=0, init=False)
    _flat: tuple[Adapter | None, FlatParameters] | None = field(default=None, init=False)
    _rounded: tuple[int, int, dict[str, Weight]] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.check_arrays()
        check_shapes(shapes_of(self.parameters), self.base_config.parameter_shapes())
        if self.adapter:
            self.adapter.check_token_ids(self.config)
            check_shapes(shapes_of(self.adapter.parameters), self.adapter.parameter_shapes(self.config))

    def __repr__(self) -> str:
        adapter = f", LoRA rank {self.adapter.rank}" if self.adapter else ""
        size = f"{self.config.parameter_count():,} parameters"
        return f"<Model {self.name}: {self.config.model_type}, {size}{adapter}>"

    @classmethod
    def random(cls, config: ModelConfig, seed: int = 42, name: str = "model") -> "Model":
        return cls(config, initial_parameters(config, seed), name)

    @property
    def base_config(self) -> ModelConfig:
        """The configuration of `parameters`. It lacks the tokens that the adapter has added."""
        return self.adapter.base_config(self.config) if self.adapter else self.config

    @property
    def base_revision(self) -> int:
        """Changes whenever `revision` does, unless training has changed only the adapter."""
        return self.revision - self._adapter_updates

    @property
    def has_trained_rows(self) -> bool:
        """Whether its adapter holds rows of a table of tokens."""
        return bool(self.adapter and self.adapter.token_ids)

    def without_adapter(self) -> "Model":
        """Gives the base as a model of its own, which shares the weights."""
        return replace(self, config=self.base_config, adapter=None)

    def with_same_weights(self) -> "Model":
        """Gives another model that shares the weights and the adapter."""
        return replace(self)

    def with_untrained_adapter(self) -> "Model":
        """Gives the model before its adapter trained. Its new tokens stay, and a new head is blank."""
        assert self.adapter
        ups = {name: each for name, each in self.adapter.parameters.items() if ".lora_B." in name}
        first = {name: np.broadcast_to(np.float32(0), each.shape) for name, each in ups.items()}
        first |= {rows_name(table): self.base_rows(table) for table in self.adapter.token_ids}
        for name, head in self.config.network.head_parameters().items():
            is_new = self.adapter.has_own_head
            first[name] = np.zeros(head.shape, np.float32) if is_new else np.asarray(self.parameters[name])
        return replace(self, adapter=replace(self.adapter, parameters=self.adapter.parameters | first))

    def with_plain_weights(self, weights: dict[str, Weight]) -> "Model":
        """Gives the model that has these in place of each `plain_weight`."""
        config = replace(self.config, residual_scale=1.0)
        if config.pooling:
            config = replace(config, pooling=replace(config.pooling, scale=1.0, shift=0.0))
        return replace(self, config=config, parameters=weights, adapter=None, origin=None, provenance=None)

    def add_adapter(
        self,
        rank: int,
        alpha: float | None = None,
        targets: Iterable[str] = EVERY_PROJECTION,
        seed: int = 42,
        last_layers: int | None = None,
    ) -> Adapter:
        """Freeze the weights and add LoRA matrices. `alpha` defaults to twice the rank."""
        if self.adapter:
            raise Error(f"{self.name} already has an adapter; call merge_adapter() before adding another")
        chosen = (targets,) if isinstance(targets, str) else tuple(targets)
        adapter = Adapter(rank, 2 * rank if alpha is None else alpha, chosen, last_layers=last_layers)
        adapter.initialise(self.config, seed)
        for name in self.config.network.head_parameters():
            adapter.parameters[name] = np.array(self.parameters[name], np.float32)
        self.adapter = adapter
        self.revision += 1
        return adapter

    def check_arrays(self) -> None:
        """Turns a weight that a program has given as a list or a PyTorch tensor into an array."""
        for tensors in (self.parameters, self.adapter.parameters if self.adapter else {}):
            for name, tensor in tensors.items():
                if hasattr(tensor, "detach") or not hasattr(tensor, "shape"):
                    try:
                        tensors[name] = np.asarray(tensor, np.float32)
                    except (RuntimeError, TypeError, ValueError):
                        raise Error(
                            f"the weight {name} is a {type(tensor).__name__}, not a NumPy array; "
                            "for one of PyTorch, give weight.detach().float().cpu().numpy()"
                        ) from None

    def merge_adapter(self) -> None:
        """Add the adapter into the weights, in fp32, and drop it."""
        if not self.adapter:
            raise Error(f"{self.name} has no adapter to merge")
        self.check_arrays()
        self.parameters.update(self.frozen_weights())
        self._rounded = self.adapter.base_bits = None
        for name in (shapes := self.config.parameter_shapes()):
            self.parameters[name] = self._merged(name)
        for name in self.parameters.keys() - shapes.keys():  # They are of the base's own head.
            del self.parameters[name]
        self.adapter = self.origin = self.provenance = self._flat = None
        self.revision += 1

    def trainable(self) -> FlatParameters:
        """Gives the adapter's parameters, or else all, in one fp32 buffer that its arrays then view."""
        self.check_arrays()
        tensors: dict[str, Weight] | dict[str, np.ndarray]
        if self.adapter:
            tensors, shapes = self.adapter.parameters, self.adapter.parameter_shapes(self.config)
        else:
            tensors, shapes = self.parameters, self.config.parameter_shapes()
            self.origin = self.provenance = None
        if (
            self._flat is None
            or self._flat[0] is not self.adapter
            or shapes_of(self._flat[1].arrays) != shapes
        ):
            self._flat = (self.adapter, FlatParameters(shapes, self.config.network))
        flat = self._flat[1]
        flat.adopt(tensors)
        return flat

    def frozen_weights(self, bits: int | None = None) -> Mapping[str, Weight]:
        """Gives the weights to compute with: its own, or a copy in the adapter's `base_bits` or in `bits`.

        The copy is made once for each revision. Weights that are mapped from a file then take no memory.
        """
        if not (bits := self._base_bits or bits):
            return self.parameters
        if self._rounded is None or self._rounded[:2] != (bits, self.base_revision):
            self._rounded, weights = None, dict(self.parameters)
            if not self._is_quantized:
                quantize_parameters(weights, bits, but_for=self.base_config.network.never_quantized)
            self._rounded = bits, self.base_revision, weights
        return self._rounded[2]

    def weight_in_use(self, name: str, bits: int | None = None) -> Weight:
        """Gives the adapter's tensor of that name, or else one of `frozen_weights`."""
        if self.adapter and name in self.adapter.parameters:
            return self.adapter.parameters[name]
        return self.frozen_weights(bits)[name]

    def move_frozen_weight(self, name: str, moved: Weight, bits: int | None = None) -> None:
        """Takes one of `frozen_weights` with the same values in other memory, and lets the old go."""
        old = self.frozen_weights(bits)[name]
        for weights in (self.parameters, self._rounded[2] if self._rounded else {}):
            if weights.get(name) is old:
                weights[name] = moved

    def frozen_weight(self, name: str, rows: slice | None = None) -> Weight:
        """Gives one of `frozen_weights`, or some of its rows, without making or keeping the others."""
        weight = self.parameters[name] if rows is None else self.parameters[name][rows]
        if self._base_bits and not self._is_quantized and name not in self.config.network.never_quantized:
            return quantize_parameter(name, weight, self._base_bits)
        return weight

    def base_rows(self, table: str, ids: Iterable[int] | None = None) -> np.ndarray:
        """Gives tokens' rows of a frozen table in fp32, by default those that the adapter replaces.

        A token that the table lacks gets its mean row.
        """
        if ids is None:
            ids = self.adapter.token_ids[table] if self.adapter else ()
        weight, wanted = self.parameters[table], np.fromiter(ids, np.int64)
        rows = np.asarray(weight[np.minimum(wanted, len(weight) - 1)], np.float32)
        if self._base_bits and not self._is_quantized and table not in self.config.network.never_quantized:
            rows = np.asarray(quantize_parameter(table, rows, self._base_bits), np.float32)
        if (is_new := wanted >= len(weight)).any():
            rows[is_new] = sample_rows(weight).mean(axis=0)
        return rows

    def mark_updated(self) -> None:
        """Starts a new revision, after a change to the trainable parameters alone."""
        self._adapter_updates += bool(self.adapter)
        self.revision += 1

    def mark_stored(self, run: str = "", folder: Path | None = None, step: int = 0) -> None:
        """Notes that the model as it is now can be loaded again: from the run with this id, or elsewhere."""
        self.lineage.revision, self.lineage.run = self.revision, run
        self.lineage.run_folder, self.lineage.step = folder, step

    @property
    def is_stored(self) -> bool:
        return self.lineage.revision == self.revision

    @property
    def run_id(self) -> str:
        """The id of the run that has the model as a checkpoint, or an empty string."""
        return self.lineage.run if self.is_stored else ""

    def adapter_change(self, name: str, rows: slice = slice(None)) -> np.ndarray | None:
        """Gives what the adapter adds to these rows of a parameter, or None."""
        if not self.adapter:
            return None
        if module := self.config.network.stacks.get(name):
            return self.adapter.change_to_experts(module, rows)
        if name not in self.config.network.transposed:
            return self.adapter.change_to(name, rows)
        change = self.adapter.change_to(name)
        return None if change is None else np.ascontiguousarray(change.T[rows])

    def plain_weight(self, name: str, rows: slice | None = None) -> np.ndarray:
        """Gives a parameter in fp32 for a program that knows no adapters, and none of our own scales."""
        weight = np.asarray(self._merged(name, rows), np.float32)
        if (pooling := self.config.pooling) and pooling.labels:
            output = self.config.network.head_layers[-1]
            if name in (output.weight, output.bias):
                return weight * np.float32(pooling.scale) + np.float32(
                    pooling.shift if name == output.bias else 0
                )
        if self.config.residual_scale != 1 and self.config.writes_to_residual(name):
            return weight * np.float32(self.config.residual_scale)
        return weight

    def save(self, folder: str | os.PathLike[str], *, allow: Iterable[str] = ()) -> None:
        """Write an fp32 folder that transformers loads, with any adapter merged into the copy."""
        from ane_train.formats import export  # formats builds Models, so it cannot be imported first

        export(self, folder, "hf", allow=allow)

    @property
    def _base_bits(self) -> int | None:
        return self.adapter.base_bits if self.adapter else None

    @property
    def _is_quantized(self) -> bool:
        return any(map(is_quantized, self.parameters.values()))

    def _merged(self, name: str, rows: slice | None = None) -> Weight:
        chosen = rows or slice(None)
        if self.adapter and name in self.adapter.parameters:
            return self.adapter.parameters[name][chosen]
        if self.adapter and (ids := self.adapter.token_ids.get(name)):
            tokens, (known, width) = range(self.config.vocab_size)[chosen], self.parameters[name].shape
            table = np.empty((len(tokens), width), np.float32)
            if tokens.start < known:
                expand(frozen := self.frozen_weight(name, rows), table[: len(frozen)])
            for token, row in zip(ids, self.adapter.parameters[rows_name(name)], strict=True):
                if token in tokens:
                    table[token - tokens.start] = row
            return table
        change = self.adapter_change(name, chosen)
        if change is None:
            return self.frozen_weight(name, rows)
        change += np.asarray(self.frozen_weight(name, rows), np.float32)
        return change
