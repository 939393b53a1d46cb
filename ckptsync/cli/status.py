"""`ckptsync status`."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any, cast

import msgspec
import typer
from rich.console import Group
from rich.live import Live
from rich.table import Table

from ckptsync.cli.terminal import cell, output, say
from ckptsync.errors import DeadlineError
from ckptsync.store.chain import Chain
from ckptsync.store.newest import Newest
from ckptsync.store.reports import Reports, status_of
from ckptsync.transport import Endpoint, dialer
from ckptsync.transport.asking import Asker
from ckptsync.transport.messages import Ask, Message, ReplicaStatus, Status

WATCH_S = 1.0
POLL_S = 0.1
ANSWER_S = 10.0

Asking = Callable[[bool], Status]  # its argument says whether to start a check of the live bytes


def status(
    address: Annotated[str, typer.Argument(help="The publisher's address, as replicas dial it, or a store.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON: with --watch, a line each time.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check each replica's live bytes.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds that --verify waits for the replicas.")] = 600,
) -> None:
    """Show what each replica serves."""
    endpoint, console = Endpoint.parse(address), output()
    with (_store if endpoint.is_store else _publisher)(endpoint) as ask, contextlib.ExitStack() as exits:
        show: Any = console.print
        if watch and console.is_terminal and not as_json:
            show = exits.enter_context(Live(console=console)).update
        for latest in _answers(ask, verify, timeout):
            if as_json:
                print(_json(latest), flush=True)
            else:
                show(_view(latest, verify))
            if not watch:
                break
    expected = [replica for replica in latest.replicas if replica.state != "replaced"]
    if verify and not (expected and all(map(_is_verified, expected))):
        raise typer.Exit(1)


def _answers(ask: Asking, verify: bool, timeout: float) -> Iterator[Status]:
    """Yields the status once every second. With `verify`, the first one waits for the replicas' checks."""
    latest, deadline = ask(verify), time.monotonic() + timeout
    while verify and any(replica.checking for replica in latest.replicas) and time.monotonic() < deadline:
        time.sleep(POLL_S)
        latest = ask(False)
    while True:
        yield latest
        time.sleep(WATCH_S)
        latest = ask(False)


@contextlib.contextmanager
def _store(endpoint: Endpoint) -> Iterator[Asking]:
    chain = Chain(endpoint)
    chain.check_exists()
    reports, newest, asked, damage = Reports(chain), Newest(chain), None, None

    def ask(verify: bool) -> Status:
        nonlocal asked, damage
        if verify:
            asked = reports.ask_for_check(newest.find())
        found, record = reports.all(), newest.find()  # in this order, so that no replica seems to be ahead
        if newest.damage and newest.damage != damage:
            say(f"warning: {newest.damage}")
        damage = newest.damage
        return status_of(found, record, asked)

    yield ask


@contextlib.contextmanager
def _publisher(endpoint: Endpoint) -> Iterator[Asking]:
    with contextlib.closing(dialer(endpoint)) as lines:
        asker = Asker(lines, endpoint.address)

        def ask(verify: bool) -> Status:
            ticket = time.monotonic_ns()

            def is_answer(message: Message) -> bool:
                return isinstance(message, Status) and message.ticket == ticket

            try:
                return cast(Status, asker.ask(Ask(ticket, verify), is_answer, ANSWER_S))
            except DeadlineError as error:
                raise DeadlineError(f"{error} With no trainer, ask a server itself: GET /v1/ckptsync/status.") from None

        yield ask


def _is_verified(replica: ReplicaStatus) -> bool:
    return replica.check is not None and replica.check.problem is None


def _json(latest: Status) -> str:
    return json.dumps({"version": latest.version, "replicas": msgspec.to_builtins(latest.replicas)})


def _view(latest: Status, verify: bool) -> Group:
    table, notes = Table(box=None, pad_edge=False), []
    for title in ("replica", "state", "version", "lag", "commit", "pause", "sync", "age"):
        table.add_column(title, overflow="fold")
    if verify:
        table.add_column("verified", overflow="fold")
    for replica in latest.replicas:
        cells: list[object] = [replica.name, replica.state, replica.version, replica.lag]
        if last := replica.last:
            cells += ["reload" if last.reloaded else "patch", f"{last.pause_s * 1000:.0f} ms", f"{last.total_s:.2f} s"]
            cells += [f"{replica.age_s or 0:.0f} s"]
        else:
            cells += [None] * 4
        check = replica.check
        if verify:
            cells.append("no answer" if not check else "NO" if check.problem else f"yes, as {check.version}")
        table.add_row(*map(cell, cells))
        if check and check.problem:
            notes.append(cell(f"{replica.name}, not verified: {check.problem}"))
        if replica.error:
            notes.append(cell(f"{replica.name}, last error: {replica.error}"))
    newest = "Nothing is published yet" if latest.version is None else f"Newest version: {latest.version}"
    heading = cell(f"{newest}. {sum(replica.is_connected for replica in latest.replicas)} replica(s) connected.")
    return Group(heading, table, *notes) if latest.replicas else Group(heading)
