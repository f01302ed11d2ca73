"""MIL ops in numpy and float64, with the published arithmetic. It shares no code with the emulator."""

import numpy as np

from ane_train import mil

KNOTS = np.linspace(-8, 8, 33)


def to_half(values):
    """Ties away from zero, NaN to 0 and no -0."""
    x = np.nan_to_num(np.asarray(values, np.float64), nan=0.0, posinf=1e6, neginf=-1e6)
    spacing = 2.0 ** np.maximum(np.frexp(x)[1] - 11, -24)
    size = np.floor(np.abs(x) / spacing + 0.5) * spacing
    return np.copysign(np.where(size > 65504, np.inf, size), x) + 0.0


def matmul(x, y, chip, start=0.0):
    total = np.zeros(np.broadcast_shapes(x[..., :1].shape, y[..., :1, :].shape)) + start
    for k in range(x.shape[-1]):
        products = x[..., k : k + 1] * y[..., k : k + 1, :]
        total += np.where(np.abs(products) >= chip.min_product, products, 0)
        total = np.where(np.abs(to_half(total)) >= 32768, total * np.inf, total)
    return np.where(np.isinf(total), 0, total) if chip.matmul_overflow == "zero" else total


def fixed_point_matmul(x, y):
    """The accumulator of M4, one product at a time, counted in its steps of 2^-16. Infinity acts as 65536."""
    x, y = (np.clip(np.asarray(a, np.float64), -65536, 65536) for a in (x, y))
    x_exponent, y_exponent = (np.maximum(np.frexp(a)[1] - 1, -14) for a in (x, y))
    total = np.zeros(np.broadcast_shapes(x[..., :1].shape, y[..., :1, :].shape))
    for k in range(x.shape[-1]):
        steps = x[..., k : k + 1] * y[..., k : k + 1, :] * 2.0**16
        kept = x_exponent[..., k : k + 1] + y_exponent[..., k : k + 1, :] >= -16
        total += kept * np.copysign(np.floor(np.abs(steps) + 0.5), steps)
        total = np.where(np.abs(total) >= 2.0**31, np.copysign(np.inf, total), total)
    return to_half(total / 2.0**16)


def conv(chip, x, weight, bias=0.0):
    sums = matmul(weight[:, :, 0, 0], x.reshape(*x.shape[:2], -1), chip, np.reshape(bias, (-1, 1)))
    return sums.reshape(len(x), -1, *x.shape[2:])


def softmax(x, axis):
    difference = x - x.max(axis, keepdims=True)
    weights = np.exp(np.where(np.isnan(difference), 0, difference))
    return weights / weights.sum(axis, keepdims=True)


def sigmoid(x):
    return np.interp(x, [-9.9375, *KNOTS, 8.3203125], [0, *to_half(1 / (1 + np.exp(-KNOTS))), 1])


def take(x, begin, size, chip):
    part = x[tuple(slice(start, start + count) for start, count in zip(begin, size, strict=True))]
    clips = begin[-1] and chip.name in ("m1", "m2", "m3")
    return np.where(np.abs(part) > 4094, part * np.inf, part) if clips else part


def flipped(x, flag):
    return x.swapaxes(-1, -2) if flag else x


def compute(kind, operands, p, chip):
    x, y = operands[0], operands[-1]
    match kind:
        case "sub":
            return x - y
        case "mul":
            return x * y
        case "real_div":
            return x / y
        case "rsqrt":
            return 1 / np.sqrt(x + p["epsilon"])
        case "inverse":
            return 1 / (x + p["epsilon"])
        case "log":
            return np.where(x + p["epsilon"] == 0, -45440, np.log(x + p["epsilon"]))
        case "sigmoid":
            return sigmoid(x)
        case "silu":
            return x * to_half(sigmoid(x))
        case "clip":
            return np.clip(x, p["alpha"], p["beta"])
        case "select":
            return np.where(*operands)
        case "softmax":
            return softmax(x, p["axis"])
        case "reduce_sum" | "reduce_mean" | "reduce_max":
            return getattr(np, kind.removeprefix("reduce_"))(x, p["axes"], keepdims=p["keep_dims"])
        case "matmul":
            return matmul(flipped(x, p["transpose_x"]), flipped(y, p["transpose_y"]), chip)
        case "conv":
            return conv(chip, *operands)
        case "relu":
            return np.maximum(x, 0)
        case "slice_by_index":
            steps = p.get("stride", [1] * x.ndim)
            rest = take(x, [b % n for b, n in zip(p["begin"], x.shape, strict=True)], x.shape, chip)
            shape = x[tuple(map(slice, p["begin"], p["end"], steps))].shape
            return rest[tuple(slice(0, n * step, step) for n, step in zip(shape, steps, strict=True))]
        case "reshape":
            return x.reshape(p["shape"])
        case "transpose":
            return x.transpose(p["perm"])
        case "slice_by_size":
            return take(x, p["begin"], p["size"], chip)
        case "concat":
            return np.concatenate(operands, p["axis"])
        case "tile":
            return np.tile(x, p["reps"])
        case "cast" | "identity":
            return x
        case "quantize":
            scaled = to_half(x * float(np.float16(1 / p["scale"])))
            return np.clip(np.sign(scaled) * np.floor(np.abs(scaled) + 0.5), -128, 127)
        case "dequantize":
            return x * p["scale"]
    return getattr(np, kind)(*operands)


def evaluate(source, inputs, chip):
    [function] = mil.parse(source.text).functions.values()
    arrays = inputs | {name: mil.read_constant(c, source.blobs) for name, c in function.constants.items()}
    with np.errstate(all="ignore"):
        values = {
            name: np.where(np.isnan(a), np.inf, a.astype(np.float64)) + 0.0 for name, a in arrays.items()
        }
        for op in function.ops:
            operands = [values[name] for name in op.inputs]
            if op.kind == "split":
                size, axis = function.types[op.output].shape, op.params["axis"]
                for index, name in enumerate(op.outputs):
                    begin = [index * n if other == axis else 0 for other, n in enumerate(size)]
                    values[name] = take(operands[0], begin, size, chip)
            else:
                values[op.output] = to_half(compute(op.kind, operands, op.params, chip))
    return {name: values[name].astype(port.numpy_dtype) for name, port in function.outputs.items()}
