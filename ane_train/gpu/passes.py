"""One batch forward and backward. It goes a branch at a time, so that no piece of the GPU's work is long."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ane_train.data import Batch
from ane_train.gpu import network
from ane_train.gpu.limits import MOST_LOGITS
from ane_train.gpu.network import COMPACT_TABLE, Evaluated, Values
from ane_train.gpu.scope import GpuRouting, Scope
from ane_train.gpu.sequences import Rows
from ane_train.gpu.soft_targets import divergence
from ane_train.gpu.weights import GpuWeights
from ane_train.kernels import Spec
from ane_train.model.adapter import matrix_names, rows_name
from ane_train.model.experts import experts_of
from ane_train.model.layers import LAYER_INPUT, RESIDUAL, Branch
from ane_train.runtime.balancing import Balancing
from ane_train.runtime.batch import counted, positions
from ane_train.runtime.routing import usage
from ane_train.support import native
from ane_train.support.errors import Error, RangeError


class Gradient(NamedTuple):
    """A part of a parameter's gradient. With `rows`, each row of `values` belongs to that row of a table."""

    name: str
    values: np.ndarray
    rows: np.ndarray | None = None

    def add_to(self, gradients: Mapping[str, np.ndarray]) -> None:
        target = gradients[self.name]
        if self.rows is None:
            with np.errstate(invalid="ignore", over="ignore"):  # The update looks at the norm.
                target += self.values
        elif len(self.rows):
            native.embed_backward(np.ascontiguousarray(self.values.T), self.rows.astype(np.int32), target)


@dataclass
class _Kept:
    """What a branch's backward pass needs. All but its products with weights is cheap to make again."""

    layer: int | None
    branch: Branch
    given: Values
    products: dict[str, tuple[mx.array, mx.array]]
    """Each as it is stored, with the factor of each token."""


class GpuPass:
    """Runs the rows that have targets, up to the last of these. It keeps what `learnt` needs of them.

    `vocabulary` lists the ids of a compact one. `check` is called between branches, and may raise.
    Each layer in `chosen` takes those experts for its tokens, whatever its router would choose.
    """

    def __init__(
        self,
        weights: GpuWeights,
        spec: Spec,
        batch: Batch,
        learnt: Collection[str] = (),
        vocabulary: np.ndarray | None = None,
        check: Callable[[], None] = lambda: None,
        chosen: Mapping[int, np.ndarray] | None = None,
    ) -> None:
        self._weights, self._spec, self._learnt, self._check = weights, spec, learnt, check
        self._batch, self._counts = batch, counted(batch)
        self._kept: list[_Kept] = []
        self._running: list[mx.array] = []
        self._logprobs: np.ndarray | None = None
        if not self._counts.any():
            self._logprobs = np.zeros((*self._counts.shape, *weights.network.head.output_shape), np.float32)
            return
        rows, columns = (np.flatnonzero(self._counts.any(axis=axis)) for axis in (1, 0))
        used = rows, slice(columns[-1] + 1)
        self._tokens, self._places = batch.tokens[used], np.flatnonzero(self._counts[used])
        self._targets = batch.tokens[:, 1:][self._counts]
        soft = batch.soft_targets
        self._soft_targets = soft and soft._replace(features=soft.features[self._counts])
        self._compact = None
        if vocabulary is not None:
            if len(others := np.setdiff1d(self._targets, vocabulary)):
                raise Error(f"token {others[0]} is a target, but is not in the compact vocabulary")
            self._targets = np.searchsorted(vocabulary, self._targets)
            self._compact = vocabulary, weights.look_up(weights.network.lm_head.table, vocabulary)
        whole = Spec(spec.config, len(batch.tokens), spec.seq_len, branching=batch.segments is not None)
        placed = positions(whole, 0, batch)

        def of_tokens(of_columns: np.ndarray | bool) -> np.ndarray:
            return np.broadcast_to(of_columns, whole.tokens).reshape(whole.rows, -1)[used]

        ends = None if placed.ends is None else of_tokens(placed.ends)
        self._scope = Scope(weights, Rows(of_tokens(placed.of_columns), of_tokens(placed.is_long), ends))
        if placed.types is not None:
            self._scope.sequences.types = of_tokens(placed.types)
        if placed.is_seen is not None:
            given = {layer: mx.array(each.astype(np.uint32)) for layer, each in (chosen or {}).items()}
            self._scope.routing = GpuRouting(np.flatnonzero(of_tokens(placed.is_seen)), given)
        self._run_forward()

    def logprobs(self) -> np.ndarray:
        """Gives the log-probability of each target that counts, and 0 elsewhere."""
        if self._logprobs is None:
            found = []
            for chunk in self._chunks():
                found.append(self._run_head(replace(self._scope, products={}), chunk, self._final[chunk]))
                self._start(found[-1:])
            self._note_logprobs(found)
        assert self._logprobs is not None
        return self._logprobs

    def balance(self, balancing: Balancing) -> None:
        """Makes `backward` add the gradient of the balancing loss."""
        if not self._counts.any():
            return
        routing = self._scope.routing
        assert routing.columns is not None
        rows = np.flatnonzero(self._counts.any(axis=1))[routing.columns // self._tokens.shape[1]]
        layers = (
            usage(rows, len(self._counts), np.asarray(chosen), np.asarray(routing.probabilities[layer]))
            for layer, chosen in routing.chosen.items()
        )
        routing.d_probabilities = mx.array(balancing.d_probabilities(np.asarray(sum(layers)))[rows])

    def features(self) -> np.ndarray:
        """Gives the head's input for each target that counts, [targets, width]. There must be one."""
        return np.asarray(self._scope.normalise(self._weights.network.lm_head.norm, self._final))

    def backward(self, weights: np.ndarray) -> Iterator[Gradient]:
        """Yields the gradient of -(weights * logprobs).sum() in parts, from the head down."""
        if not self._counts.any():
            return
        d_final, made = self._head_backward(mx.array(-weights[self._counts].astype(np.float32)))
        d_residual = mx.zeros((self._tokens.size, d_final.shape[1]))
        d_residual[mx.array(self._places)] = d_final
        d_passing = {RESIDUAL: d_residual.reshape(*self._tokens.shape, -1)}
        d_layer_inputs: dict[int | None, mx.array] = {}
        while self._kept:
            kept = self._kept.pop()
            earlier, made = made, self._branch_backward(kept, d_passing)
            if LAYER_INPUT in d_passing:
                d_layer_inputs[kept.layer] = d_passing.pop(LAYER_INPUT) + d_layer_inputs.get(kept.layer, 0)
            is_wanted = self._kept or self._stem_learns
            self._start([*made.values(), *(d_passing.values() if is_wanted else ())])
            yield from self._on_host(earlier)
        yield from self._on_host(made)
        if self._stem_learns:
            yield from self._stem_backward(d_passing[RESIDUAL], d_layer_inputs)

    @property
    def _stem_learns(self) -> bool:
        tables = self._weights.network.stem.tables
        return any(table in self._learnt or rows_name(table) in self._learnt for table in tables)

    def _start(self, arrays: list[mx.array]) -> None:
        """Starts a piece of work, and waits for the one before. So the GPU never waits for Python."""
        self._check()
        mx.async_eval(arrays)
        mx.eval(self._running)
        self._running = arrays

    def _run_forward(self) -> None:
        keeps = self._stem_learns
        for done in network.run_layers(self._scope, self._tokens):
            keeps = keeps or bool(self._learnt_in(done.scope, done.branch))
            products = {} if self._spec.recompute or not keeps else _products_to_keep(done)
            if keeps:
                self._kept.append(_Kept(done.scope.layer, done.branch, done.given, products))
            residual, wanted = done.values[RESIDUAL], [*done.sent, *(x for p in products.values() for x in p)]
            done.values.clear()  # MLX frees a value as soon as it is used, unless Python holds it.
            done.scope.products.clear()
            self._start(wanted)
        self._final = residual.reshape(self._tokens.size, -1)[mx.array(self._places)]

    def _chunks(self) -> list[slice]:
        step = max(32, MOST_LOGITS // self._weights.network.head.outputs)
        return [slice(at, at + step) for at in range(0, len(self._targets), step)]

    def _run_head(self, scope: Scope, chunk: slice, residual: mx.array) -> mx.array:
        logits = network.run_head(scope, residual, self._compact) / self._spec.temperature
        if soft := self._soft_targets:
            return -divergence(self._weights, logits, soft.head, soft.features[chunk])
        return -mx.fast.cross_entropy(logits, mx.array(self._targets[chunk].astype(np.int32)))

    def _note_logprobs(self, chunks: list[mx.array]) -> None:
        found = np.asarray(mx.concatenate(chunks))
        if not np.isfinite(found).all():
            raise RangeError("the logits are not finite, so the model's weights have diverged")
        self._logprobs = np.zeros(self._counts.shape, np.float32)
        self._logprobs[self._counts] = found

    def _head_backward(self, d_logprobs: mx.array) -> tuple[mx.array, Values]:
        head = self._weights.network.lm_head
        paths = [*(each.path for each in head.parameters(self._final.shape[1])), rows_name(head.table)]
        learnt = self._parameters([path for path in paths if path in self._learnt])
        if self._compact and learnt.pop(head.table, None) is not None:
            learnt[COMPACT_TABLE] = self._compact[1]
        found, d_final, totals = [], [], Values()
        for chunk in self._chunks():

            def run(given: Values, own: Values, chunk: slice = chunk) -> list[mx.array]:
                return [self._run_head(replace(self._scope, learnt=own, products={}), chunk, given[RESIDUAL])]

            (logprobs,), d_given, made = vjp(run, {RESIDUAL: self._final[chunk]}, learnt, [d_logprobs[chunk]])
            totals = {name: each + totals[name] if totals else each for name, each in made.items()}
            found.append(logprobs)
            d_final.append(d_given[RESIDUAL])
            self._start([logprobs, d_final[-1], *totals.values()])
        if self._logprobs is None:
            self._note_logprobs(found)
        return mx.concatenate(d_final), totals

    def _branch_backward(self, kept: _Kept, d_passing: Values) -> Values:
        """Takes the gradients of what a branch sent back to what it was given, and gives its parameters'."""
        products = {name: halves * factors for name, (halves, factors) in kept.products.items()}
        scope = replace(self._scope, layer=kept.layer, products=products)
        sent = [name for name in network.sent_by(kept.branch) if name in d_passing]

        def run(given: Values, own: Values) -> list[mx.array]:
            values = network.run_branch(replace(scope, learnt=own), kept.branch, given)
            return [values[name] for name in sent]

        learnt = self._parameters(self._learnt_in(scope, kept.branch))
        _, d_given, made = vjp(run, kept.given, learnt, [d_passing.pop(name) for name in sent])
        for name, gradient in d_given.items():
            d_passing[name] = gradient + d_passing[name] if name in d_passing else gradient
        return made

    def _stem_backward(
        self, d_residual: mx.array, d_layer_inputs: Mapping[int | None, mx.array]
    ) -> Iterator[Gradient]:
        weights, stem = self._weights, self._weights.network.stem
        rows = network.stem_rows(self._scope, self._tokens)
        paths = (each.path for each in stem.parameters(len(weights.network.layers)))
        learnt = self._parameters([path for path in paths if path in self._learnt and path not in rows])

        def run(looked_up: Values, own: Values) -> list[mx.array]:
            residual, *inputs = network.run_stem(replace(self._scope, learnt=own, products={}), looked_up)
            return [residual, *(each for layer, each in enumerate(inputs) if layer in d_layer_inputs)]

        looked_up = {table: weights.look_up(table, each) for table, each in rows.items()}
        d_inputs = [
            d_layer_inputs[layer] for layer in range(len(weights.network.layers)) if layer in d_layer_inputs
        ]
        _, d_rows, made = vjp(run, looked_up, learnt, [d_residual, *d_inputs])
        yield from self._on_host(made)
        for table, read in rows.items():
            values = np.asarray(d_rows[table]).reshape(read.size, -1)
            if table in self._learnt:
                yield Gradient(table, values, read.ravel())
            elif trained := weights.token_rows(table):
                places, own_rows = trained.find(read.ravel())
                yield Gradient(rows_name(table), values[places], own_rows)

    def _learnt_in(self, scope: Scope, branch: Branch) -> list[str]:
        paths = [each.path for each in branch.parameters() if each.path != branch.scalar]
        modules = [linear.module for linear in branch.linears]
        if experts := experts_of(branch):
            modules += experts.adapter_modules.values()
        paths += [path for module in modules for path in matrix_names(module)]
        return [name for name in map(scope.name, paths) if name in self._learnt]

    def _parameters(self, names: Sequence[str]) -> Values:
        return {name: self._weights.array(name) for name in names}

    def _on_host(self, made: Values) -> Iterator[Gradient]:
        for name, values in made.items():
            if self._compact and name == COMPACT_TABLE:
                yield Gradient(self._weights.network.lm_head.table, np.asarray(values), self._compact[0])
            else:
                yield Gradient(name, np.asarray(values))


def _products_to_keep(done: Evaluated) -> dict[str, tuple[mx.array, mx.array]]:
    """Gives a branch's products in half the space. Its last is needed only by a norm that follows it."""
    products = list(done.scope.products.items())
    # The delta rule normalises outputs that are nearly 0, which magnifies any rounding.
    kept, dtype = {}, mx.float32 if done.branch.is_recurrent else mx.float16
    for name, values in products if done.branch.post_norm or done.branch.sum_norm else products[:-1]:
        factors = mx.maximum(mx.abs(values).max(axis=-1, keepdims=True), 1e-20) * 2.0**-14
        kept[name] = (values / factors).astype(dtype), factors
    return kept


def vjp(
    run: Callable[[Values, Values], list[mx.array]], given: Values, learnt: Values, d_results: list[mx.array]
) -> tuple[list[mx.array], Values, Values]:
    """Gives the results of `run`, and the gradients of both of its arguments."""

    def named(arrays: Sequence[mx.array]) -> tuple[Values, Values]:
        first, rest = arrays[: len(given)], arrays[len(given) :]
        return dict(zip(given, first, strict=True)), dict(zip(learnt, rest, strict=True))

    results, gradients = mx.vjp(
        lambda *arrays: run(*named(arrays)), [*given.values(), *learnt.values()], d_results
    )
    return results, *named(gradients)
