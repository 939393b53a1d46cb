"""An error on its way from one rank to the others."""

from typing import NamedTuple

from ckptsync.errors import SyncError, describe


class Fault(NamedTuple):
    """The name of one of ckptsync's error classes, and a message."""

    kind: str
    text: str

    @classmethod
    def of(cls, error: BaseException, prefix: str = "") -> "Fault":
        kind = next((kind for kind in SyncError.__subclasses__() if isinstance(error, kind)), SyncError)
        return cls(kind.__name__, prefix + describe(error))

    def error(self) -> SyncError:
        return next((kind for kind in SyncError.__subclasses__() if kind.__name__ == self.kind), SyncError)(self.text)
