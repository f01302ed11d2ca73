"""Trains a model on a reward of your own: sample replies, then make the better ones likelier.

python examples/reward.py HuggingFaceTB/SmolLM2-135M-Instruct rewarded
"""

import sys

import numpy as np

import ane_train

PROMPTS = ["Describe the sea.", "Tell me about a fox.", "What is a lantern for?", "Describe a market."]
SAMPLES, REPLY_TOKENS, SEQ_LEN = 8, 16, 64


def reward(reply: str) -> float:
    """Any function of the text will do. This one is the share of its characters that are an e or a space."""
    return (reply.count("e") + reply.count(" ")) / max(len(reply), 1)


def train(model: ane_train.Model, steps: int = 40, lr: float = 1e-3) -> list[float]:
    """Gives each step's mean reward."""
    settings = {"lora_rank": 8, "batch_size": SAMPLES, "seq_len": SEQ_LEN, "accum": 1, "warmup": 0}
    means = []
    # The trainer adds the adapter, so it comes first. The generator follows the weights as they change.
    with (
        ane_train.Trainer(model, steps=steps, lr=lr, **settings) as trainer,
        ane_train.Generator(model) as generator,
    ):
        tokenizer = generator.tokenizer
        assert tokenizer, "the model needs a tokenizer"
        for step in range(steps):
            prompt = tokenizer.encode_prompt(PROMPTS[step % len(PROMPTS)])
            seeds = list(range(step * SAMPLES, (step + 1) * SAMPLES))
            drawn = generator.tokens_many(
                [prompt] * SAMPLES, max_tokens=REPLY_TOKENS, temperature=1, seed=seeds
            )
            replies = list(drawn)
            rewards = np.array([reward(tokenizer.decode(reply)) for reply in replies])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

            tokens, weights = np.zeros((SAMPLES, SEQ_LEN + 1), int), np.zeros((SAMPLES, SEQ_LEN))
            for row, reply in enumerate(replies):
                stopped = len(reply) < REPLY_TOKENS and len(tokenizer.stop_ids) == 1  # and on a known token
                ids = [*prompt, *reply, *[*tokenizer.stop_ids] * stopped]
                tokens[row, : len(ids)] = ids
                # weights[row, i] is for the target tokens[row, i + 1]. Below 0, it makes that less likely.
                weights[row, len(prompt) - 1 : len(ids) - 1] = advantages[row] / (SAMPLES * REPLY_TOKENS)
            trainer.step(tokens, weights=weights)
            means.append(float(rewards.mean()))
            print(f"step {step + 1}  reward {means[-1]:.3f}  {tokenizer.decode(replies[0])!r}")
    return means


if __name__ == "__main__":
    source, folder = sys.argv[1:]
    train(tuned := ane_train.load(source))
    tuned.save(folder)
