"""Turns options into a recipe, and says which options go together."""

from __future__ import annotations

from ane_train.errors import Error
from ane_train.kernels import Recipe
from ane_train.model import Model, ModelConfig
from ane_train.planning.options import Options


def check_combination(options: Options, backward: bool) -> None:
    if options.quantize != "none" and backward and not options.lora_rank:
        raise Error("--quantize is for frozen weights: add --lora-rank, or train without it")
    if options.quantize != "none" and options.weights not in ("auto", "baked"):
        raise Error(
            f"--quantize bakes the weights into the programs, so it excludes --weights {options.weights}"
        )
    if options.lanes == 2 and options.batch_size % 2:
        raise Error(
            f"--lanes 2 splits the batch in half, which --batch-size {options.batch_size} does not allow"
        )
    if options.lanes == 2 and options.weights == "packed":
        raise Error("--lanes 2 needs weights that both halves can read: use --weights separate or baked")
    if options.dw_share and backward and options.lora_rank:
        raise Error("--dw-share has no use with LoRA: frozen weights have no gradient to compute")


def is_auto(options: Options, name: str) -> bool:
    return getattr(options, name) in ("auto", None)


def with_defaults(options: Options) -> Options:
    """The fixed meaning of `auto` on the emulator, so that equal runs give equal bits."""
    defaults = {
        "plan": "fused",
        "weights": "separate" if options.quantize == "none" else "baked",
        "activation": "exp",
        "dw_share": 0.0,
        "classifier_share": 0.0,
        "lanes": 1,
    }
    return options.replace(**{k: v for k, v in defaults.items() if is_auto(options, k)})


def lane_counts(asked: Options, weights: str) -> tuple[int, ...]:
    """Those that `asked` leaves open, and that its batch and these weights allow."""
    most = 2 if asked.batch_size % 2 == 0 and weights != "packed" else 1
    return tuple(count for count in range(1, most + 1) if asked.lanes in (None, count))


def with_adapter_of(model: Model, options: Options) -> Options:
    """A model that comes with an adapter goes on with that adapter."""
    adapter = model.adapter
    if adapter is None:
        return options
    if options.lora_rank not in (0, adapter.rank):
        raise Error(
            f"--lora-rank is {options.lora_rank}, but the model has an adapter of rank {adapter.rank}"
        )
    if options.lora_alpha not in (None, adapter.alpha):
        raise Error(f"--lora-alpha is {options.lora_alpha:g}, but the model's adapter has {adapter.alpha:g}")
    return options.replace(
        lora_rank=adapter.rank, lora_alpha=adapter.alpha, lora_targets=tuple(adapter.targets)
    )


def make_recipe(config: ModelConfig, options: Options, backward: bool = True) -> Recipe:
    check_combination(options, backward)
    options = with_defaults(options)
    rank, lanes = options.lora_rank, options.lanes or 1
    return Recipe(
        config,
        options.batch_size // lanes,
        options.seq_len,
        plan=options.plan,
        weights=options.weights,
        activation=options.activation,
        quantize=options.quantize,
        lora_rank=rank,
        lora_scale=(options.lora_alpha or 2 * rank) / rank if rank else 1.0,
        lora_targets=options.lora_targets if rank else (),
        backward=backward,
        norm_on_device=options.weights == "baked",
        dw_share=(options.dw_share or 0.0) * backward,
        classifier_share=options.classifier_share or 0.0,
        lanes=lanes,
    )
