"""Trainers on the emulator, and batches that they can learn."""

from support.gradients import random_tokens

import ane_train

BATCHES = [random_tokens(40, 1, 32, seed) for seed in range(60)]


def trainer_for(folder, **options):
    settings = {"seq_len": 32, "accum": 1, "lr": 2e-3, "warmup": 3, "steps": 60, "device": "emulator"}
    return ane_train.Trainer(ane_train.load(folder), **settings | options)


def weights_of(trainer):
    return trainer.model.trainable().buffer.copy()
