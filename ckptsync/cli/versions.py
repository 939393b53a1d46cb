"""`ckptsync versions`."""

import json
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

import typer
from rich.cells import cell_len, set_cell_size
from rich.filesize import decimal

from ckptsync.cli.terminal import cell, progress_bar, say
from ckptsync.errors import DamageError, InputError
from ckptsync.handoff import ahead
from ckptsync.store.chain import REQUESTS, Chain
from ckptsync.store.documents import anchor_folder
from ckptsync.transport import Endpoint
from ckptsync.transport.messages import Label

SHOWN = 100  # in the table, by default
RUN = 64  # the most manifests that one thread reads in a row
TITLES = ("version", "published (UTC)", "as", "written", "anchor")
LAST_HELP = f"List only the newest N. Default: {SHOWN} in the table, and all in JSON."


class VersionRow(NamedTuple):
    number: int
    version: Label | None = None
    time: str | None = None
    kind: str = "damaged"
    bytes: int | None = None
    digest: str | None = None
    anchor: str | None = None


def versions(
    address: Annotated[str, typer.Argument(help="A store, such as s3://BUCKET/PREFIX or file://FOLDER.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help=LAST_HELP)] = None,
) -> None:
    """List the versions in a store, the oldest first."""
    if not (endpoint := Endpoint.parse(address)).is_store:
        raise InputError(f"{address} is not a store. A publisher has only its newest version: see `ckptsync status`.")
    chain = Chain(endpoint)
    chain.check_exists()
    numbers = chain.numbers()
    count = last or (len(numbers) if as_json else SHOWN)
    rows = _read(chain, numbers[-count:])
    if as_json:
        print(json.dumps([row._asdict() for row in rows]))
        return
    print(_table(rows) if rows else "Nothing is published yet.")
    if count < len(numbers):
        say(f"these are the newest {count:,} of {len(numbers):,} versions; --last {len(numbers)} lists all")


def _read(chain: Chain, numbers: list[int]) -> list[VersionRow]:
    anchors, rows = set(chain.anchors()), list[VersionRow]()
    size = min(len(numbers) // REQUESTS + 1, RUN)
    runs = [numbers[start : start + size] for start in range(0, len(numbers), size)]
    with progress_bar("Reading") as progress:
        for found in ahead(lambda run: [_row(chain, number, number in anchors) for number in run], runs, REQUESTS):
            rows += filter(None, found)
            progress(len(rows), len(numbers))
    return rows


def _row(chain: Chain, number: int, is_anchored: bool) -> VersionRow | None:
    """Reads the row of one version, or None if a clean-up has just deleted it."""
    anchor = chain.bucket.locate(anchor_folder(number)) if is_anchored else None
    try:
        record = chain.look_up(number)
    except DamageError:
        return VersionRow(number, anchor=anchor)
    if record is None:
        return None
    manifest = record.manifest
    time, kind = datetime.fromtimestamp(manifest.stamp / 1e9, UTC).isoformat(), "delta" if manifest.parent else "whole"
    return VersionRow(number, manifest.label, time, kind, manifest.written, manifest.digest, anchor)


def _table(rows: list[VersionRow]) -> str:
    """Lays rows out as plain lines. rich's table takes minutes over a long chain, and breaks an anchor's address."""
    lines: list[tuple[str, ...]] = [TITLES]
    for row in rows:
        time, written = row.time and row.time[:19].replace("T", " "), row.bytes and decimal(row.bytes)
        lines.append(tuple(cell(value).plain for value in (row.version, time, row.kind, written, row.anchor)))
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines)
