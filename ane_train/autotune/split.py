"""How the rows of a pass are dealt out between the device and the GPU."""

from __future__ import annotations

from dataclasses import dataclass

from ane_train.kernels.choices import folded_steps
from ane_train.options import Options


def is_on_gpu(options: Options) -> bool:
    """Says whether the GPU runs everything."""
    return options.device == "gpu" or options.gpu_share == 1


def excludes_gpu(options: Options) -> bool:
    """Says whether the frozen weights are rounded in the way that only baked programs have."""
    return options.weights == "baked" and options.quantize != "none"


@dataclass(frozen=True)
class Split:
    """The rows of a pass, which holds the batches of `options.fold` steps, and how many the GPU takes."""

    options: Options
    rows: int
    gpu_rows: int

    @classmethod
    def of(cls, options: Options) -> Split:
        """Rounds the share to whole rows. While it is `auto`, or the pass has one row, the GPU has none."""
        rows, together = options.batch_size * folded_steps(options), options.rows_together
        if is_on_gpu(options):
            return cls(options, rows, rows)
        if not options.gpu_share or isinstance(options.gpu_share, str) or rows < 2 * together:
            return cls(options, rows, 0)
        groups = max(1, round(options.gpu_share * rows / together))
        return cls(options, rows, min(groups * together, rows - together))

    @property
    def device_rows(self) -> int:
        return self.rows - self.gpu_rows

    @property
    def share(self) -> float:
        return self.gpu_rows / self.rows

    @property
    def on_device(self) -> Options:
        """The options of the device's rows, as if they were the whole job."""
        options = self.options.replace(gpu_share=0.0)
        if not self.gpu_rows:
            return options
        passes = -(-options.accum // folded_steps(options))
        return options.replace(batch_size=self.device_rows, fold=1, accum=passes, offload="off")

    def with_choices(self, on_device: Options) -> Options:
        """Gives the options of the whole job, with the choices that were made for the device's rows."""
        names = ("batch_size", "accum", "fold", "gpu_share", "offload") if self.gpu_rows else ()
        return on_device.replace(**{name: getattr(self.options, name) for name in names})

    @property
    def on_gpu(self) -> Options:
        """The options of the whole pass, without the choices that only the device's programs have."""
        return self.options.replace(lanes=1, weights="auto")
