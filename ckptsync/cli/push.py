"""`ckptsync push`."""

import functools
from collections.abc import Callable, Iterable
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
from ckptsync.errors import InputError
from ckptsync.publish.publisher import Publisher
from ckptsync.publish.request import Encoding
from ckptsync.publish.update import Report
from ckptsync.source.ignore import Ignore
from ckptsync.transport.endpoint import STORE_SCHEMES
from ckptsync.transport.messages import parse_label

# A sync quantizes what is not quantized, and a replica keeps the static scales that it is not sent.
TOLERATED = {"no-config", "weight-not-quantized", "input-scale-missing", "kv-scale-missing"}
TOLERATED |= {ENCODING, NEWER_COPY}  # a sync reads any encoding, and gives the warning itself
IGNORE_HELP = "Pattern of tensors to leave out, or config.KEY for a key that may differ. Repeatable."


class _Bar(Progress):
    """A progress bar that asks `state` for (done, total) whenever it is drawn, so the caller is free to block."""

    def __init__(self, title: str, state: Callable[[], tuple[int, int]] = lambda: (0, 0)) -> None:
        self._state = state
        super().__init__(title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), console=console)
        self.add_task(title, total=None)

    def get_renderables(self) -> Iterable[RenderableType]:
        done, total = self._state()
        if total:
            for task in self.task_ids:
                self.update(task, completed=done, total=total)
        return super().get_renderables()

    def finish(self) -> None:
        self._state = lambda: (1, 1)


def push(
    path: Annotated[Path, typer.Argument(help="A safetensors file, or a folder of them.")],
    bind: Annotated[str, typer.Option(help="The address that the replicas dial, or a store.")],
    replicas: Annotated[int | None, typer.Option(min=1, help="How many to wait for: 1, or for a store none.")] = None,
    like: Annotated[str | None, typer.Option(help="For a store: the served model's folder or Hub id.")] = None,
    version: Annotated[str | None, typer.Option(help="The label. Default: the highest plus one.")] = None,
    encoding: Annotated[Encoding, typer.Option(help="What goes on the wire.")] = "auto",
    partial: Annotated[bool, typer.Option("--partial", help="Leave tensors that PATH lacks as they are.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for replicas, and again for the sync.")] = 600,
    ignore: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help=IGNORE_HELP)] = None,
    skip_checks: SkipChecks = False,
) -> None:
    """Send a checkpoint on disk to running replicas, or to a store."""
    patterns, label, is_store = ignore or [], parse_label(version), bind.startswith(STORE_SCHEMES)
    if is_store and partial:
        raise InputError(
            "--partial cannot build on a stored version. Run `ckptsync export`, replace the tensors in what it writes, "
            "and push all of that."
        )
    if like is not None and not is_store:
        raise InputError("--like is for a store. Running replicas say themselves which format they want: leave it out.")
    with _Bar("Checking") as bar:
        weight_files(path)  # a damaged checkpoint is refused before anyone waits
        if not skip_checks:
            options = Options(ignored=Ignore(patterns).covers)
            check_first(path, options, TOLERATED | ({INCOMPLETE} if partial else set()))
        bar.finish()

    with Publisher(bind, encoding=encoding, like=like) as publisher:
        publish = functools.partial(publisher.publish, path, label, partial=partial, timeout=timeout, ignore=patterns)
        if is_store:
            report = _store(publisher, lambda: publish(min_replicas=replicas))
        else:
            say(f"waiting for {replicas or 1} replica(s) on {publisher.address}")
            publisher.wait_for(replicas or 1, timeout)
            with _Bar("Sending", publisher.bytes_sent) as bar:
                report = publish()
                bar.finish()
    if replicas or not is_store:
        _tell(report)


def _store(publisher: Publisher, publish: Callable[[], Report]) -> Report:
    """Publishes to a store, with a bar for each of its two copies: the version, and then its anchor."""

    def state(copies_before: int) -> tuple[int, int]:
        written, size = publisher.bytes_stored()
        return min(max(written - copies_before * size, 0), size), size

    with _Bar("Storing", lambda: state(0)) as bar:
        report = publish()
        bar.finish()
    say(f"version {report.version} is stored, in {report.wire_bytes:,} bytes")
    with _Bar("Writing its anchor", lambda: state(1)) as bar:
        publisher.close()
        bar.finish()
    return report


def _tell(report: Report) -> None:
    say(
        f"{report.replicas} replica(s) serve version {report.version}: {report.wire_bytes:,} bytes as "
        f"{report.encoding}, {report.pause_s * 1000:.0f} ms of pause, {report.total_s:.1f} s in all"
    )
    for name, why in report.stragglers.items():
        say(f"{name} does not serve it: {why}")
