"""Every error that ckptsync raises. Each also inherits the built-in that fits it."""

import reprlib
from collections.abc import Sequence

NO_WEIGHTS = "The engine holds no valid weights. It will answer once ckptsync has committed a version."


class SyncError(Exception):
    """Root of every error that ckptsync raises."""


class InputError(SyncError, ValueError):
    """A tensor, file or argument was refused. Nothing was written."""


class UnsupportedError(SyncError, NotImplementedError):
    """An engine setting or checkpoint format that ckptsync cannot keep exact."""


class ReplicaError(SyncError, RuntimeError):
    """A replica could not take or serve a version."""


class StoreError(SyncError, RuntimeError):
    """A store could not be read or written."""


class DamageError(StoreError):
    """An object of a store is missing, or is not what was written."""


class DeadlineError(SyncError, TimeoutError):
    """A wait ran out."""


def describe(error: BaseException) -> str:
    """An error as a sentence for a peer. One that is not ours keeps its type's name, which is often the only clue."""
    return str(error) if isinstance(error, SyncError) else f"{type(error).__name__}: {error}"


def by_rank(errors: Sequence[str | None]) -> str | None:
    """The ranks' errors as one text. Each is said once, with the first rank that has it unless all do."""
    ranks: dict[str, list[int]] = {}
    for rank, error in enumerate(errors):
        if error:
            ranks.setdefault(error, []).append(rank)
    lines = (text if len(at) == len(errors) else f"Rank {at[0]}: {text}" for text, at in ranks.items())
    return " ".join(lines) or None


def listed(names: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """Joins the first few names, and says how many more there are."""
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def printable(text: str) -> str:
    """Text from a peer or a file, with control characters spelled out so that no terminal obeys them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def shown(value: object) -> str:
    """A bad argument as short text for a message, even if its own repr fails."""
    try:
        return printable(reprlib.repr(value))
    except Exception:
        return f"a {type(value).__name__}"


def how_to_install(extra: str) -> str:
    """The cure for a missing optional dependency."""
    return f"In your clone of ckptsync, run: pip install -c constraints.txt '.[{extra}]'"
