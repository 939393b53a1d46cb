import re

import pytest
import typer

import ckptsync
from ckptsync.cli import app
from tests.conftest import ROOT
from tests.support.manual import FENCE, HEADING, PAGES, anchor


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    return {anchor(title) for _, title in HEADING.findall(prose(page))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    broken = []
    for path, part in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (part and part not in anchors(target)):
            broken.append(f"{path}#{part}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in prose(PAGES[0])] == []


def test_the_api_page_has_every_public_name():
    assert [name for name in ckptsync.__all__ if name not in prose(ROOT / "docs/api.md")] == []


def test_the_commands_page_has_every_command_and_flag():
    commands = typer.main.get_command(app).commands
    assert [name for name in commands if f"ckptsync {name}" not in (ROOT / "docs/commands.md").read_text()] == []
    documented = set(re.findall(r"--[\w-]+", (ROOT / "docs/commands.md").read_text()))
    flags = {flag for command in commands.values() for option in command.params for flag in option.opts}
    assert {flag for flag in flags if flag.startswith("--")} - documented == set()


def test_every_page_that_the_code_names_exists():
    folders = ("benchmarks", "ckptsync", "deploy", "examples", "tests")
    sources = [file.read_text() for folder in folders for file in ROOT.glob(f"{folder}/**/*.py")]
    named = {page for source in sources for page in re.findall(r"docs/[\w-]+\.md", source)}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
