"""Trains with TRL's GRPOTrainer until it has a held-out reward. It imports nothing of the package."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from typing import Any

import datasets
import peft
import reward_tasks
import torch
import transformers
import trl


class Validation(transformers.TrainerCallback):
    """Scores greedy replies as `finetune` does, and prints the reward with the time so far."""

    def __init__(self, task: str, options: dict[str, Any], began: float) -> None:
        self._task, self._options, self._began = task, options, began

    def on_train_begin(self, _: Any, state: Any, control: Any, **objects: Any) -> None:
        self._validate(state, control, objects["model"], objects["processing_class"])

    def on_step_end(self, _: Any, state: Any, control: Any, **objects: Any) -> None:
        is_last = state.global_step == state.max_steps or time.process_time() > self._options["cpu_s"]
        if state.global_step % self._options["eval_every"] == 0 or is_last:
            self._validate(state, control, objects["model"], objects["processing_class"])

    def _validate(self, state: Any, control: Any, model: Any, tokenizer: Any) -> None:
        _, records = reward_tasks.splits(self._task)
        given = tokenizer.apply_chat_template(
            [each["prompt"] for each in records],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
            tokenizer_kwargs={"padding_side": "left"},
        )
        written = model.generate(**given, max_new_tokens=self._options["max_tokens"], do_sample=False)
        texts = tokenizer.batch_decode(written[:, given["input_ids"].shape[1] :], skip_special_tokens=True)
        rewards = reward_tasks.TASKS[self._task][1](
            completions=[[{"content": text}] for text in texts],
            answer=[each.get("answer") for each in records],
        )
        reward = sum(rewards) / len(rewards)
        times = {"cpu_s": time.process_time(), "wall_s": time.time() - self._began}
        print("validation", json.dumps({"step": state.global_step, "reward": reward, **times}), flush=True)
        control.should_training_stop = (
            reward >= self._options["goal"] or times["cpu_s"] > self._options["cpu_s"]
        )


def main(task: str, stored: str, began: str) -> None:
    """`stored` has the options of our run, which TRL gets too, and the `goal` and `cpu_s` to stop at."""
    options = json.loads(stored)
    with tempfile.TemporaryDirectory() as out:
        # TRL's defaults of bf16 and recomputation would only slow it here.
        settings = trl.GRPOConfig(
            out,
            max_steps=options["steps"],
            num_generations=options["group_size"],
            per_device_train_batch_size=options["group_size"],
            gradient_accumulation_steps=options["prompts_per_step"],
            max_completion_length=options["max_tokens"],
            learning_rate=options["lr"],
            warmup_steps=options["warmup"],
            lr_scheduler_type="cosine_with_min_lr",
            lr_scheduler_kwargs={"min_lr_rate": 0.1},
            adam_beta2=0.95,
            weight_decay=options["weight_decay"],
            save_steps=options["save_every"],
            seed=options["seed"],
            bf16=False,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
            report_to="none",
            disable_tqdm=True,
        )
        rank = options["lora_rank"]
        trl.GRPOTrainer(
            options["model"],
            reward_tasks.TASKS[task][1],
            settings,
            train_dataset=datasets.Dataset.from_list(reward_tasks.splits(task)[0]),
            peft_config=peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"),
            callbacks=[Validation(task, options, float(began))],
        ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
