"""Runs MIL programs on the CPU, on the hardware's surface layout and with its arithmetic.

Rounding has ties away from zero, and keeps subnormals. What would be a NaN is 0, and a NaN input acts as
an infinity. A matmul adds its products in order, and overflows as soon as a partial sum does.

Exact arithmetic assumes that:
- every chip has the function tables that were read on M6, and M5 sums as M4 and M6 do;
- `real_div` and `softmax` are made of `inverse` and `exp`, and `pow` is accurate. Nothing is published;
- from M2 on, a conv sums int8 products before it applies their scale. github.com/Epistates/pmetal gave
  that reason for an overflow, and nobody has confirmed it.

It leaves out three reported effects: M3's rounding of each product to fp16, M1's rounding of products in
groups of four, and M1's ties to even, which are disputed.
"""

from ane_train.device.emulator.device import Emulator

__all__ = ["Emulator"]
