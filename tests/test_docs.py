"""The README and the pages under docs/: examples run, links lead somewhere, commands are there."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import typer

from tests.support.frameworks import QUIET
from tests.support.standin import StandIn
from turnfold import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)(`{3,})(\w*)[^\n]*\n(.*?)^ *\2$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"""\]\(<?([^)\s>]+)|\b(?:src|href|srcset)="([^"]+)"|^\[[^]^]+\]: +(\S+)""", re.M)


def read(page):
    return page.read_text(encoding="utf-8")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def examples(text):
    """The Python blocks as one script, with each line at the number that it has on the page."""
    script = ""
    for block in FENCE.finditer(text):
        indent, _, language, code = block.groups()
        if language == "python":
            script += "\n" * (text.count("\n", 0, block.start(4)) - script.count("\n"))
            script += re.sub(f"(?m)^{indent}", "", code)
    return script


def run_examples(page, folder):
    script, empty = folder / f"{page.stem}_md.py", folder / "empty"
    script.write_text(examples(read(page)), encoding="utf-8")
    empty.mkdir()
    own = ("TURNFOLD_", "OPENAI_", "ANTHROPIC_", "LANGSMITH_", "LANGCHAIN_")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    with StandIn() as provider:
        # The Agents SDK would send its traces to OpenAI, whatever the base URL.
        environ |= provider.environ | QUIET
        ran = subprocess.run(
            [sys.executable, script],
            cwd=empty,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    return ran, provider.refusals


def anchors(page):
    headings = re.findall(r"(?m)^#+ +(.+)", FENCE.sub("", read(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    for link in map("".join, LINK.findall(prose)):
        parts = urlsplit(link)
        if parts.scheme or parts.netloc:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        has_anchor = parts.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and parts.fragment not in anchors(target)):
            yield link


def commands(group, path="turnfold"):
    for name, member in group.commands.items():
        if hasattr(member, "commands"):
            yield from commands(member, f"{path} {name}")
        elif not member.hidden:
            yield f"{path} {name}"


@each([page for page in PAGES if examples(read(page))])
def test_the_examples_run(page, tmp_path):
    ran, refusals = run_examples(page, tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert not refusals


@each(PAGES)
def test_relative_links_and_images_resolve(page):
    assert list(broken_links(page)) == []


def test_every_command_is_documented():
    names = list(commands(typer.main.get_command(cli.commands())))
    assert "turnfold demo" in names
    # A table of commands may leave out the program's name.
    rows = re.sub(r"(?m)^\| `", "turnfold ", read(ROOT / "docs" / "cli.md"))
    text = "\n".join([rows, *map(read, PAGES)])
    assert [name for name in names if not re.search(rf"{name}(?![\w-])", text)] == []


def test_a_failing_example_is_reported_at_its_line_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nn = 0\n```\n```sh\nls\n```\n- A list\n  ```python\n  1 / n\n  ```\n"
    )
    ran, _ = run_examples(page, tmp_path)
    assert "line 9" in ran.stderr
    assert "ZeroDivisionError" in ran.stderr


def test_a_missing_file_image_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `top`\n[a](#the-top) [b](page.md#gone) [c](gone.md) `[d](code)` ![e](gone.png)\n"
        '<img src="gone.svg"> [f](https://example.com/gone)\n'
    )
    assert list(broken_links(page)) == ["page.md#gone", "gone.md", "gone.png", "gone.svg"]


def test_the_tutorial_prints_what_it_says(tmp_path):
    text = read(ROOT / "docs" / "tutorial.md")
    (tmp_path / "agent.py").write_text(examples(text), encoding="utf-8")
    environ = {name: value for name, value in os.environ.items() if name != "TURNFOLD_STORE"}
    environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environ['PATH']}"
    sessions = [block[4] for block in FENCE.finditer(text) if block[3] == "console"]
    assert sessions
    for command, _, shown in (session.partition("\n") for session in sessions):
        options = {"cwd": tmp_path, "env": environ, "capture_output": True, "text": True}
        ran = subprocess.run(command.removeprefix("$ "), shell=True, **options)
        assert (ran.stdout, ran.stderr) == (shown, "")
