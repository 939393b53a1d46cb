"""What `ckptsync` says about itself."""

from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

from ckptsync.cli import app

COMMANDS = typer.main.get_command(app).commands


def test_version_names_the_releases_that_a_bug_report_needs():
    result = CliRunner().invoke(app, ["--version"])
    assert result.exit_code == 0
    assert result.stdout == f"ckptsync {version('ckptsync')}, torch {version('torch')}, vLLM {version('vllm')}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_spells_out_every_flag_on_a_narrow_terminal(name):
    shown = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80"}).stdout
    flags = [flag for option in COMMANDS[name].params for flag in option.opts if flag.startswith("--")]
    assert flags
    assert [flag for flag in flags if flag not in shown] == []
