"""The validation loss that an optimizer reaches from scratch, with 512 tokens in each update.

python benchmarks/optimizers.py --model tiny --data tinyshakespeare.txt --optimizer muon --updates 240 0.003
"""

import argparse

import ane_train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rates", type=float, nargs="+", metavar="LR")
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--data", required=True)
    parser.add_argument("--optimizer", default="adamw")
    parser.add_argument("--updates", type=int, default=300)
    arguments = parser.parse_args()
    for rate in arguments.rates:
        with ane_train.Trainer(
            ane_train.load(arguments.model), optimizer=arguments.optimizer, lr=rate, steps=arguments.updates,
            warmup=20, accum=1, batch_size=8, seq_len=64,
        ) as trainer:  # fmt: skip
            history = trainer.fit(arguments.data, eval_every=0, eval_batches=16)
        print(f"--lr {rate}: {history.report['val_loss']:.3f}", flush=True)


if __name__ == "__main__":
    main()
