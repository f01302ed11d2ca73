"""Small models all of whose matrices stay in their file, and a record of what is read from it."""

import json
import os
import threading
from concurrent.futures import wait

import numpy as np
import torch
from support.models import random_reference

import ane_train
from ane_train.formats.io import tensor_file
from ane_train.model.quantized import quantize_parameters, stored_tensors
from ane_train.runtime import offloading

LAYERS = 5


def write_model(folder, patch, kind="llama", bits=16, **shape):
    patch.setattr(tensor_file, "_LARGE_FILE_BYTES", 0)
    layers = 6 if kind == "gemma4_text" else LAYERS
    shape = {"num_hidden_layers": layers, "tie_word_embeddings": False} | shape
    if kind == "qwen3_moe":
        shape |= {
            "hidden_size": 128,
            "num_experts": 11,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
        }
    random_reference(kind, **shape).to(torch.bfloat16).save_pretrained(folder)
    if bits != 16:
        quantize_folder(folder, bits)
    return folder


def quantize_folder(folder, bits):
    weights = ane_train.load(folder).parameters
    quantize_parameters(weights, bits)
    tensors = {name: np.array(each) for name, each in stored_tensors(weights).items()}
    (path := folder / "model.safetensors").unlink()
    tensor_file.write_tensors(path, tensor_file.layout_of(tensors), tensors.values())
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization"] = {"bits": bits, "group_size": 64}
    (folder / "config.json").write_text(json.dumps(settings))


def mapped_model(folder, patch, kind="llama", bits=16):
    model, random = ane_train.load(write_model(folder, patch, kind, bits)), np.random.default_rng(0)
    for matrix in model.add_adapter(4).parameters.values():
        matrix[...] = random.normal(0, 0.05, matrix.shape)
    return model


def read_at_once(patch):
    """Keeps what a step reads ahead for the next from being counted in both."""
    fill = offloading._Disk.fill

    def waiting(self, memory, copy, reads):
        fill(self, memory, copy, reads)
        wait(reads)

    patch.setattr(offloading._Disk, "fill", waiting)


class Reads:
    """Notes the offset, the size and the thread of each read from now on."""

    def __init__(self, patch):
        self.made, preadv = [], os.preadv

        def noting(descriptor, buffers, offset):
            self.made.append((offset, len(buffers[0]), threading.current_thread()))
            return preadv(descriptor, buffers, offset)

        patch.setattr(os, "preadv", noting)

    def most_often(self):
        times = np.zeros(max(offset + size for offset, size, _ in self.made), int)
        for offset, size, _ in self.made:
            times[offset : offset + size] += 1
        return times.max()
