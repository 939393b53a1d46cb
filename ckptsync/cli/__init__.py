"""The `ckptsync` command."""

from importlib.metadata import version
from typing import Annotated

import typer

from ckptsync.builds import installed_version
from ckptsync.cli.bench import bench
from ckptsync.cli.doctor import doctor
from ckptsync.cli.export import export
from ckptsync.cli.push import push
from ckptsync.cli.quantize import quantize
from ckptsync.cli.selftest import selftest
from ckptsync.cli.serve import serve
from ckptsync.cli.status import status
from ckptsync.cli.terminal import say
from ckptsync.cli.versions import versions
from ckptsync.errors import SyncError

# Plain help, because rich's tables cut long flags short on a terminal of 80 columns.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(serve)
app.command()(push)
app.command()(quantize)
app.command()(status)
app.command()(versions)
app.command()(export)
app.command()(doctor)
app.command()(selftest)
app.command()(bench)


def _print_version(asked: bool) -> None:
    if asked:
        vllm = installed_version() or "not installed"
        print(f"ckptsync {version('ckptsync')}, torch {version('torch')}, vLLM {vllm}")
        raise typer.Exit


@app.callback()
def _(
    asked: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the versions of ckptsync, torch and vLLM.")
    ] = False,
) -> None:
    """Exact, in-place weight sync from a trainer to live FP8 vLLM servers."""


def main() -> None:
    try:
        app(prog_name="ckptsync")
    except SyncError as error:
        say(f"error: {error}")
        raise SystemExit(1) from None
