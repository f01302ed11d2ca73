"""Everything that decides the text of a model's programs: padded sizes and the choices of plan."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from ane_train.kernels.choices import check_combination, folded_steps, with_defaults
from ane_train.kernels.forms import AVOIDABLE, LAST_RESORT
from ane_train.mil.ir import ALIGNMENT
from ane_train.model import ModelConfig
from ane_train.options import TILES, Options, checked_as
from ane_train.support.checks import choice, several

CHUNK = ALIGNMENT
"""Columns in every pass of generation. It is the narrowest that a port may be, so one token costs no less."""

BLOCK = 512
"""Published timings of attention favour blocks of about this many queries."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Spec:
    """A model, the shape of one dispatch, and how its programs are made."""

    config: ModelConfig
    rows: int
    """The rows of the batch that go through one dispatch."""
    seq_len: int
    plan: str = "fused"
    weights: str = "separate"
    activation: str = "exp"
    quantize: str = "none"
    lora_rank: int = 0
    lora_scale: float = 1.0
    lora_targets: tuple[str, ...] = ()
    first_adapted: int = 0
    """The layers below it have no adapter, and no backward pass unless it `trains_rows`."""
    trains_rows: bool = False
    """Whether an adapter trains rows of the embedding, so that the gradient must pass through every layer."""
    backward: bool = True
    norm_on_device: bool = False
    dw_share: float = 0.0
    classifier_share: float = 0.0
    lanes: int = 1
    """Parts of the batch that take turns on the device, so that the host works on one while another runs."""
    fold: int = 1
    """The steps whose batches make up those of the lanes."""
    recompute: bool = False
    """Whether a layer keeps only its input, and runs forward again before it runs backward."""
    offloads: bool = False
    """Whether streamed weights stay on disk, and are read again in every pass."""
    kept_layers: int = 0
    """How many layers' offloaded weights are read only once, since `Budget` has memory to spare for them."""
    weight_sets: int = 1
    """The sets of surfaces for streamed weights. Layers take them in turn; `Budget` says if a second fits."""
    cache: int = 0
    """The positions in generation's KV cache. With 0, each row is a whole sequence."""
    segmented: bool = False
    """Whether a row may hold several examples. Ops then learn from `Positions` where each begins."""
    branching: bool = False
    """Whether several of a row's examples may go on from one prefix. RoPE's tables are then inputs too."""
    avoid: tuple[str, ...] = ()
    """The forms, of the table in `forms`, whose fallbacks take their place."""
    tile: int = TILES[0]
    """About the most outputs, and the deepest sum, of one product with a weight."""
    block: int = BLOCK
    """The most queries in a block of attention."""
    temperature: float = 1.0
    """What the host divides the logits by."""

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        options: Options,
        backward: bool = True,
        cache: int = 0,
        trains_rows: bool = False,
    ) -> Spec:
        """Makes the spec for training, for evaluation (no `backward`) or for generation (a `cache` too)."""
        check_combination(options, backward)
        avoid = checked_as("avoid", options.avoid, several(choice(*AVOIDABLE)))
        options = with_defaults(options)
        rank, lanes, layers = options.lora_rank, options.lanes or 1, config.num_hidden_layers
        return cls(
            config,
            1 if cache else options.batch_size * folded_steps(options) // lanes,
            CHUNK if cache else options.seq_len,
            plan=options.plan,
            weights=options.weights,
            activation=options.activation,
            quantize=options.quantize,
            lora_rank=rank,
            lora_scale=(options.lora_alpha or 2 * rank) / rank if rank else 1.0,
            lora_targets=options.lora_targets if rank else (),
            first_adapted=max(0, layers - (options.lora_layers or layers)) if rank else 0,
            trains_rows=trains_rows and backward,
            backward=backward,
            # In generation the host has to write the chunk anyway, and there the norms suit every model.
            norm_on_device=options.weights == "baked" and not cache,
            dw_share=(options.dw_share or 0.0) * backward,
            classifier_share=0.0 if cache else options.classifier_share or 0.0,
            lanes=1 if cache else lanes,
            fold=1 if cache else folded_steps(options),
            recompute=backward and options.recompute == "on",
            offloads=options.offload == "on",
            cache=cache,
            segmented=(options.pack or not config.network.is_causal) and not cache,
            branching=options.pack and options.share_prefixes and not cache,
            tile=options.tile or TILES[0],
            block=BLOCK,
            temperature=1.0 if cache else options.policy_temperature,
            avoid=tuple(sorted(avoid)),
        )

    @property
    def step_rows(self) -> int:
        """The rows of all lanes, and of all folded steps."""
        return self.rows * self.lanes

    @property
    def batch_size(self) -> int:
        return self.step_rows // self.fold

    @property
    def row_length(self) -> int:
        return aligned(self.seq_len)

    @property
    def tokens(self) -> int:
        """The width of every activation: the padded rows of the batch, side by side."""
        return self.rows * self.row_length

    @property
    def attends_in_blocks(self) -> bool:
        """Shorter rows and caches are quicker in one program, and their scores are still small."""
        is_long = self.cache > 4 * self.block if self.cache else self.row_length > 2 * self.block
        return is_long and not self.avoids("attention-blocks")

    @property
    def trains_base(self) -> bool:
        return self.backward and not self.lora_rank

    @property
    def backward_layers(self) -> int:
        """How many layers have a backward pass."""
        if not self.backward:
            return 0
        return self.config.num_hidden_layers - (0 if self.trains_rows else self.first_adapted)

    @property
    def streams(self) -> bool:
        return self.weights == "streamed"

    @property
    def queued_layers(self) -> int:
        """How many layers the sgemm queue may fall behind. With a share of dW gone, it can catch up later."""
        return 4 if self.dw_share else 1 if self.recompute else 2

    def avoids(self, form: str) -> bool:
        assert form in AVOIDABLE, form
        return form in self.avoid or (
            form in LAST_RESORT and (self.plan, self.weights) == ("classic", "packed")
        )

    def keeps(self, layer: int) -> bool:
        """Spreads the kept layers evenly, so that the disk reads on while they run."""
        layers = self.config.num_hidden_layers
        return (layer + 1) * self.kept_layers // layers > layer * self.kept_layers // layers

    def dw_on_device(self, layer: int) -> bool:
        """Spreads the device's share evenly over the layers, so that the CPU's queue never runs dry.

        A folded pass usually ends in an update, which waits for the queue. So the device then takes layer 0,
        whose backward comes last.
        """
        whole = math.ceil if self.fold > 1 else round
        return bool(whole((layer + 1) * self.dw_share) > whole(layer * self.dw_share))

    def of_layer(self, layer: int) -> Spec:
        """Keeps only what decides that layer's programs, so that equal programs have equal specs."""
        any_dw = any(map(self.dw_on_device, range(self.config.num_hidden_layers)))
        spec = dataclasses.replace(
            self,
            dw_share=float(any_dw),
            classifier_share=0.0,
            lanes=1,
            fold=1,
            recompute=False,
            offloads=False,
            kept_layers=0,
            weight_sets=1,
            trains_rows=False,
        )
        if self.streams:
            spec = dataclasses.replace(spec, weights="separate", quantize="none")
        if layer >= self.first_adapted:
            return spec
        if self.trains_rows:
            return dataclasses.replace(spec, lora_targets=(), dw_share=0.0)
        return dataclasses.replace(spec, lora_rank=0, lora_targets=(), backward=False, dw_share=0.0)
