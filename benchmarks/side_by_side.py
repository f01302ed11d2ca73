"""Times 32 prompts side by side against the same prompts alone, and compares their texts."""

from __future__ import annotations

import argparse
import statistics
import time

import ane_train

THINGS = "rivers bees volcanoes libraries trains glaciers bread clocks"
ASKS = (
    "Write a story about {}.",
    "Explain {} in detail.",
    "List ten facts on {}.",
    "Why do {} matter? Say more.",
)
PROMPTS = [ask.format(thing) for thing in THINGS.split() for ask in ASKS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--alone", type=int, default=4, help="how many of the prompts to run alone too")
    parser.add_argument("--cpu-time", action="store_true", help="for the emulator on a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    with ane_train.Generator(arguments.model) as generator:
        print(generator.device.description)
        generator.generate(PROMPTS[0], max_tokens=1)
        alone, seconds = {}, []
        for prompt in PROMPTS[:: len(PROMPTS) // arguments.alone + 1]:
            start = clock()
            alone[prompt] = generator.generate(prompt, max_tokens=arguments.max_tokens)
            seconds.append(clock() - start)
        start = clock()
        texts = dict(
            zip(PROMPTS, generator.generate_many(PROMPTS, max_tokens=arguments.max_tokens), strict=True)
        )
        together, one = clock() - start, statistics.median(seconds)
    print(
        f"one prompt {one:.2f} s, {len(PROMPTS)} prompts {together:.2f} s: {together / one:.2f} times as long"
    )
    print(
        f"{sum(texts[prompt] == text for prompt, text in alone.items())} of {len(alone)} texts are as alone"
    )


if __name__ == "__main__":
    main()
