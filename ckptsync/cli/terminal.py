"""What the commands share: messages and progress on stderr, options, and ending in order."""

import json
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.text import Text

from ckptsync.errors import InputError, printable
from ckptsync.formats.scheme import as_block

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

BLOCK_HELP = "Block size, such as 64. Default: 128, unless no layer is made of such blocks. For int4, the group: 32."
KEEP_HELP = "Glob of tensors to leave unquantized. Repeatable."


def say(text: str) -> None:
    console.print(f"ckptsync: {printable(text)}")


def output() -> Console:
    """A console for tables on stdout."""
    out = Console(markup=False, emoji=False, highlight=False)
    if not out.is_terminal:
        out.width = 200
    return out


def cell(value: object) -> Text:
    return Text("-" if value is None else printable(str(value)).replace("\n", " "))


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a progress bar, and yields the function of (done, total) that moves it."""
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def cleaning_up_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into SystemExit. By default it skips every `finally`, and leaves drafts and children behind."""
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def parse_object(flag: str, text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise InputError(f"""{flag} takes a JSON object such as '{{"name": true}}', not {text!r}.""")


def parse_block(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})(?:[x,](\d{1,9}))?", text)):
        raise InputError(f"--block takes a size such as 128 or 64x128, not {text!r}.")
    return as_block((int(match[1]), int(match[2] or match[1])))
