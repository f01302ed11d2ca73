"""The commands and examples of the manual run, page by page, on a very small chat model.

Other programs' commands are left out, what `mpirun` would start runs as one process, and every run stops
after its first step.
"""

import contextlib
import dataclasses
import io
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import transformers
from support import runs
from support.encoders import WORDS, random_encoder, save_tokenizer
from support.text_data import conversation, make_tokenizer, write_jsonl

import ane_train
from ane_train.cli.main import main

ROOT = Path(__file__).parents[1]
REFERENCE = ("python", "data-formats", "exports", "generation", "losses")
PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs/guide").glob("*.md")),
    *(ROOT / f"docs/reference/{name}.md" for name in REFERENCE),
]
SPELLINGS = {"ane-train": "", "python -m ane_train.train": "train", "scripts/train": "train"}
ENCODERS = {"all-MiniLM-L6-v2": {"auto": transformers.AutoModel}, "ms-marco-MiniLM-L6-v2": {}}
SHORTER = {r"(steps|max_tokens)=\d+": r"\1=2", r"range\(100\)": "range(8)", "stories110m": "tiny"}


def examples(page):
    """(language, text), in the order of the page."""
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8")):
        if language == "python":
            yield language, block
        elif language in ("sh", ""):
            for line in block.replace("\\\n", "").splitlines():
                line = re.sub(r"^mpirun .* -m ", "python -m ", line)
                starts = (start for start in SPELLINGS if line.startswith(f"{start} "))
                yield from (("sh", SPELLINGS[start] + line.removeprefix(start)) for start in starts)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """All that the pages take for granted."""
    folder, tokenizer = tmp_path_factory.mktemp("files"), make_tokenizer("qwen3")
    config = dataclasses.replace(runs.CONFIG, vocab_size=tokenizer.vocab_size, residual_scale=1.0)
    model = ane_train.Model.random(config)
    model.tokenizer_files = dict(tokenizer.files)
    model.save(folder / "base")
    pieces = make_tokenizer("llama2")
    model = ane_train.Model.random(dataclasses.replace(config, vocab_size=pieces.vocab_size))
    model.tokenizer_files = dict(pieces.files)
    ane_train.formats.export(model, folder / "llama2c", "llama2c")
    (folder / "llama2c/model.bin").rename(folder / "stories15M.bin")
    (folder / "llama2c/tokenizer.bin").rename(folder / "tokenizer.bin")
    for name, word in [("chats.jsonl", "cat"), ("test.jsonl", "dog")]:
        write_jsonl(folder / name, [{"messages": conversation(f"{word} {n}", "river")} for n in range(12)])
    write_jsonl(
        folder / "pairs.jsonl", [{"prompt": f"{n}", "chosen": "cat", "rejected": "dog"} for n in range(12)]
    )
    write_jsonl(folder / "books.jsonl", [{"text": runs.story(3, seed)} for seed in range(4)])
    (folder / "book.txt").write_text(runs.story(600))
    guide = (ROOT / "docs/guide/base-models.md").read_text(encoding="utf-8")
    (folder / "chat.jinja").write_text(re.search(r"(?s)```jinja\n(.*?)```", guide)[1])
    write_jsonl(folder / "questions.jsonl", [{"prompt": f"{n}", "answer": "cat"} for n in range(12)])
    for name, settings in ENCODERS.items():
        random_encoder(num_hidden_layers=1, id2label={0: "LABEL_0"}, **settings).save_pretrained(
            folder / name
        )
        save_tokenizer(folder / name)
    texts = [(" ".join([*WORDS[n % 5 : n % 7], word]), word) for n in range(20) for word in ("card", "money")]
    for name in ("tickets.csv", "new.csv", "test.csv"):
        (folder / name).write_text("text,category\n" + "".join(f"{text},{word}\n" for text, word in texts))
    write_jsonl(folder / "searches.jsonl", [{"anchor": text, "positive": word} for text, word in texts])
    judged = [{"query": text, "passage": "card", "label": int(word == "card")} for text, word in texts]
    write_jsonl(folder / "judged.jsonl", judged)
    (folder / "run.toml").write_text('model = "tiny"\n')
    (folder / "questions.txt").write_text("cat\ndog\n")
    data = ["--data", str(folder / "chats.jsonl"), "--steps", "2", "--sample-tokens", "2"]
    assert main(["finetune", "--model", str(folder / "base"), *data, "--out", str(folder / "earlier")]) == 0
    assert (
        main(["export", str(folder / "earlier"), "--to", str(folder / "my-adapter"), "--format", "peft"]) == 0
    )
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_a_pages_examples_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "here"))
    for language, text in examples(page):
        text = re.sub(r"(HuggingFaceTB|mlx-community)/[\w.-]+", str(files / "base"), text)
        text = re.sub(r"(sentence-transformers|cross-encoder)/", f"{files}/", text)
        for pattern, shorter in SHORTER.items():
            text = re.sub(pattern, shorter, text)
        if language == "python":
            exec(text, {"__name__": "example"})
            continue
        command, _, output = text.partition(" > ")
        words = shlex.split(command, comments=True)
        for word in words:
            if word.startswith("runs/") and not os.path.exists(word):
                shutil.copytree("earlier", word)
        if words[0] in ("train", "finetune") and "--resume" not in words:
            shutil.rmtree(words[words.index("--out") + 1] if "--out" in words else "runs", ignore_errors=True)
            words += ["--max-time", "0.001", "--eval-batches", "1", "--sample-tokens", "2"]
            words += [] if "--data" in words else ["--data", "book.txt"]
        if words[0] == "export":
            shutil.rmtree(words[words.index("--to") + 1], ignore_errors=True)
        if words[0] in ("generate", "chat"):
            # The random model's likeliest reply is blank, and a later command may train on these.
            words += ["--max-tokens", "2", "--temperature", "5", "--seed", "1"]
        if words[0] == "doctor":
            continue  # It takes long, so the next test runs it.
        monkeypatch.setattr("sys.stdin", io.StringIO("cat\n"))
        with contextlib.ExitStack() as stack:
            if output:
                file = stack.enter_context(open(output, "w", encoding="utf-8"))
                stack.enter_context(contextlib.redirect_stdout(file))
            assert main(words) == 0, text


@pytest.mark.slow
def test_the_commands_of_doctor_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = {text.strip() for page in PAGES for language, text in examples(page) if language == "sh"}
    doctors = sorted(command for command in commands if command.startswith("doctor"))
    assert doctors
    for command in doctors:
        assert main(shlex.split(command, comments=True)) == 0, command
