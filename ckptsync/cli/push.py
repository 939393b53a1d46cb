"""`ckptsync push`."""

import re
import time
from concurrent import futures
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from ckptsync.checkpoint.files import read_headers, read_tensors, weight_files
from ckptsync.cli.doctor import SkipChecks, check_first
from ckptsync.cli.terminal import console, say
from ckptsync.doctor.examination import Options
from ckptsync.publish.publisher import Publisher
from ckptsync.publish.transfer import Encoding

REDIAL_S = 0.5  # replicas redial five times a second or more, so any beyond --replicas are in by then
# A sync quantizes what is not quantized, and a replica keeps the static scales that it is not sent.
TOLERATED = {"no-config", "weight-not-quantized", "input-scale-missing", "kv-scale-missing"}


def push(
    path: Annotated[Path, typer.Argument(help="A safetensors file, or a folder of them.")],
    bind: Annotated[str, typer.Option(help="The address that the replicas dial.")],
    replicas: Annotated[int, typer.Option(min=1, help="How many replicas to wait for.")] = 1,
    version: Annotated[str | None, typer.Option(help="The label. Default: the replicas' plus one.")] = None,
    encoding: Annotated[Encoding, typer.Option(help="What goes on the wire.")] = "auto",
    partial: Annotated[bool, typer.Option("--partial", help="Leave tensors that PATH lacks as they are.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for replicas, and again for the sync.")] = 600,
    skip_checks: SkipChecks = False,
) -> None:
    """Send a checkpoint on disk to running replicas."""
    files = weight_files(path)
    if not skip_checks:
        check_first(path, Options(), TOLERATED | ({"tensor-missing"} if partial else set()))
    count = len(read_headers(files))  # a damaged file is refused before anyone waits
    label = int(version) if version and re.fullmatch(r"0|[1-9][0-9]{0,17}", version) else version

    with Publisher(bind, encoding=encoding) as publisher:
        say(f"waiting for {replicas} replica(s) on {publisher.address}")
        publisher.wait_for(replicas, timeout)
        time.sleep(REDIAL_S)
        with Progress(console=console) as bar:
            tensors = bar.track(read_tensors(files), total=count, description="Reading")
            pending = publisher.publish(tensors, label, partial=partial, wait=False, timeout=timeout)
            sending = bar.add_task("Sending", total=None)
            while not futures.wait([pending], timeout=0.1).done:
                sent, total = publisher._hub.progress
                bar.update(sending, completed=sent, total=total or None)
            report = pending.result()
            bar.update(sending, completed=1, total=1)
    say(
        f"{report.replicas} replica(s) serve version {report.version}: {report.wire_bytes:,} bytes as "
        f"{report.encoding}, {report.pause_s * 1000:.0f} ms of pause, {report.total_s:.1f} s in all"
    )
