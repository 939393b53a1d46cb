"""What the commands share: messages on stderr, and options."""

import re

from rich.console import Console

from ckptsync.errors import InputError, printable
from ckptsync.quant.scheme import as_block

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

BLOCK_HELP = "Block size, such as 128 or 64. Default: the largest, up to 128, that fits the model."


def say(text: str) -> None:
    console.print(f"ckptsync: {printable(text)}")


def parse_block(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})(?:[x,](\d{1,9}))?", text)):
        raise InputError(f"--block takes a size such as 128 or 64x128, not {text!r}.")
    return as_block((int(match[1]), int(match[2] or match[1])))
