"""An 8B model with an adapter is exported in under 8 GB. Run with -s to see the peaks."""

import json
import math
import shutil
import struct
import sys

import pytest
from support.export_models import byte_level_files
from support.shapes import LLAMA_8B
from support.toolchain import ROOT, run

from ane_train.formats.hf.config import config_settings
from ane_train.model.quantized import group_names

EXPORT = """
import json, resource, sys, ane_train
model = ane_train.load(sys.argv[1])
model.add_adapter(8)
model.trainable().buffer[:] = 1e-4
kept = ane_train.formats.export(model, sys.argv[2], **json.loads(sys.argv[3]))
assert bool(kept.losses) == ("eval_data" in sys.argv[3])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
SCORED = {"eval_data": [{"prompt": "a", "completion": "b"}], "device": "emulator"}
CASES = {
    "hf fp32": (16, {"dtype": "fp32"}),
    "hf bf16": (16, {"dtype": "bf16"}),
    "gguf fp16": (16, {"format": "gguf"}),
    "gguf int8": (16, {"format": "gguf", "quantize": "int8"}),
    "gguf int4": (16, {"format": "gguf", "quantize": "int4"}),
    "hf int4, scored": (4, {"quantize": "int4"} | SCORED),
    "llama2c-q8": (16, {"format": "llama2c-q8"}),
}


def write_base(folder, bits):
    """Its weights are a hole in the file, which reads as zeros and takes memory like any others."""
    for name, content in byte_level_files().items():
        (folder / name).write_bytes(content)
    quantization = {"quantization": {"bits": bits, "group_size": 64}} if bits < 16 else {}
    (folder / "config.json").write_text(json.dumps(config_settings(LLAMA_8B) | quantization))
    tensors = {}
    for name, shape in LLAMA_8B.parameter_shapes().items():
        tensors[name] = "BF16", shape
        if quantization and len(shape) == 2:
            tensors[name] = "U32", (shape[0], shape[1] * bits // 32)
            tensors |= dict.fromkeys(group_names(name), ("BF16", (shape[0], shape[1] // 64)))
    entries, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + int(dtype[-2:]) // 8 * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode().ljust(1 << 17)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + end)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_peak(case, tmp_path):
    bits, settings = CASES[case]
    if shutil.disk_usage(tmp_path).free < (needed := 10e9 if "int4" in case else 40e9):
        pytest.skip(f"the export needs {needed / 1e9:g} GB of free disk")
    write_base(tmp_path, bits)
    try:
        out = tmp_path / "out"
        peak = int(run(sys.executable, "-c", EXPORT, tmp_path, out, json.dumps(settings), PYTHONPATH=ROOT))
    finally:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
    print(f"{case}: {peak / 1e9:.2f} GB")
    assert peak < 8e9
