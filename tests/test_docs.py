"""The manual agrees with the code, and its links lead somewhere."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from ane_train.cli.flags import Parser, default_text, given_options
from ane_train.options import FIELDS, flag

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_SUFFIXES = (".py", ".pyi", ".cpp", ".h", ".mm")
SOURCE_FOLDERS = ("ane_train", "benchmarks", "csrc", "docs", "examples", "scripts", "tests", ".ci", ".github")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_page_of_options_lists_exactly_the_options_as_the_help_does():
    section = prose(ROOT / "docs/reference/options.md")
    rows = re.findall(r"(?m)^- `(--[\w-]+)`(?: \((.*?)\))?: (.*)$", section)
    assert [row[:2] for row in rows] == [(flag(name), default_text(FIELDS[name])) for name in FIELDS]
    for (_, _, meaning), field in zip(rows, FIELDS.values(), strict=True):
        assert meaning.replace("`", "").startswith(field.metadata["help"])


@pytest.mark.parametrize("command", ["finetune", "train", "eval", "generate", "export", "inspect"])
def test_the_example_in_a_commands_help_is_a_valid_command_line(command):
    parser = Parser()
    importlib.import_module(f"ane_train.cli.{command}").add_arguments(parser)
    (example,) = re.findall(rf"(?m)^  ane-train {command} (.*)", parser.format_help().replace("\\\n", ""))
    arguments = parser.parse_strictly(shlex.split(example))
    assert given_options(arguments).get("model") or vars(arguments).get("sources") or arguments.source


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def is_ours(path, page):
    """The guides also name the user's own files and folders, such as `runs/tiny`."""
    folder, slash, _ = path.partition("/")
    is_package = page.parent.name == "internals" and (ROOT / "ane_train" / folder).is_dir()
    return path.endswith(SOURCE_SUFFIXES) or (slash and (folder in SOURCE_FOLDERS or is_package))


def exists(path):
    """A page may leave out the first folders of a path."""
    return (ROOT / path).exists() or any(any((ROOT / folder).rglob(path)) for folder in SOURCE_FOLDERS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_paths_that_a_page_names_exist(page):
    text = prose(page).partition("\n## Sources\n")[0]  # Those are files of other projects.
    words = [word for span in re.findall(r"`([^`]+)`", text) for word in span.split()]
    paths = [word for word in words if re.fullmatch(r"[\w.][\w./-]*", word) and is_ours(word, page)]
    written_by_the_reader = re.findall(r"Save this as `(.*?)`", text)
    assert [path for path in paths if path not in written_by_the_reader and not exists(path)] == []
