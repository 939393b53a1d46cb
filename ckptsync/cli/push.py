"""`ckptsync push`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from ckptsync.checkpoint.choice import NEWER_COPY
from ckptsync.checkpoint.documents import ENCODING
from ckptsync.checkpoint.files import weight_files
from ckptsync.checkpoint.shards import INCOMPLETE
from ckptsync.cli.doctor import SkipChecks, check_first
from ckptsync.cli.terminal import console, say
from ckptsync.doctor.examination import Options
from ckptsync.publish.publisher import Publisher
from ckptsync.publish.transfer import Encoding

# A sync quantizes what is not quantized, and a replica keeps the static scales that it is not sent.
TOLERATED = {"no-config", "weight-not-quantized", "input-scale-missing", "kv-scale-missing"}
TOLERATED |= {ENCODING, NEWER_COPY}  # a sync reads any encoding, and gives the warning itself
IGNORE_HELP = "Pattern of tensors to leave out, or config.KEY for a key that may differ. Repeatable."


class _Sending(Progress):
    """A bar that follows the publisher whenever it is drawn, so the caller is free to block."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        columns = ("Sending", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self.add_task("", total=None)

    def get_renderables(self) -> Iterable[RenderableType]:
        sent, total = self._publisher._hub.progress
        for task in self.task_ids if total else ():
            self.update(task, completed=sent, total=total)
        return super().get_renderables()


def push(
    path: Annotated[Path, typer.Argument(help="A safetensors file, or a folder of them.")],
    bind: Annotated[str, typer.Option(help="The address that the replicas dial.")],
    replicas: Annotated[int, typer.Option(min=1, help="How many replicas to wait for.")] = 1,
    version: Annotated[str | None, typer.Option(help="The label. Default: the replicas' plus one.")] = None,
    encoding: Annotated[Encoding, typer.Option(help="What goes on the wire.")] = "auto",
    partial: Annotated[bool, typer.Option("--partial", help="Leave tensors that PATH lacks as they are.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for replicas, and again for the sync.")] = 600,
    ignore: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help=IGNORE_HELP)] = None,
    skip_checks: SkipChecks = False,
) -> None:
    """Send a checkpoint on disk to running replicas."""
    patterns = ignore or []
    weight_files(path)  # a damaged checkpoint is refused before anyone waits
    if not skip_checks:
        check_first(path, Options(ignore=patterns), TOLERATED | ({INCOMPLETE} if partial else set()))
    label = int(version) if version and re.fullmatch(r"0|[1-9][0-9]{0,17}", version) else version

    with Publisher(bind, encoding=encoding) as publisher:
        say(f"waiting for {replicas} replica(s) on {publisher.address}")
        publisher.wait_for(replicas, timeout)
        with _Sending(publisher):
            report = publisher.publish(path, label, partial=partial, timeout=timeout, ignore=patterns)
    say(
        f"{report.replicas} replica(s) serve version {report.version}: {report.wire_bytes:,} bytes as "
        f"{report.encoding}, {report.pause_s * 1000:.0f} ms of pause, {report.total_s:.1f} s in all"
    )
    for name, why in report.stragglers.items():
        say(f"{name} does not serve it: {why}")
