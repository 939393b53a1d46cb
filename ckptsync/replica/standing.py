"""What a replica knows of its publisher's versions, and whether it may therefore answer."""

import logging
import threading
from collections import deque
from collections.abc import Callable

import msgspec

from ckptsync.errors import NO_WEIGHTS, printable
from ckptsync.transport.endpoint import STORE_SCHEMES
from ckptsync.transport.messages import Label

START_TRAINER = (
    "Start the trainer without waiting for /health: its publisher waits for the server. To wait for the server to be "
    "up, poll GET /v1/ckptsync/status."
)
SERVE_ANYWAY = (
    "To serve the start-up weights with no trainer, pass --serve-startup-weights, or set "
    "CKPTSYNC_SERVE_STARTUP_WEIGHTS=1."
)
ERROR_CHARACTERS = 2000
MISSED_LABELS = 64

log = logging.getLogger("ckptsync")


class View(msgspec.Struct, frozen=True, kw_only=True):
    """A standing at one moment."""

    version: Label | None = None
    newest: Label | None = None
    connected: bool = False
    last_error: str | None = None
    refusal: str | None = None  # why it answers no request
    told: bool = False  # a publisher has said what is current, or has synced it
    catching_up: bool = False  # all that it has served came from a store, and its publisher may have a later version

    @property
    def problem(self) -> str | None:
        """Why its weights do not count as current, whatever their bytes."""
        if self.refusal or self.newest in (None, self.version):
            return self.refusal
        return f"It serves version {self.version!r}, but the newest is {self.newest!r}."


class Standing:
    """Decides whether a replica may answer. Any thread may call it, and `show` hears of each change in order."""

    def __init__(
        self,
        address: str = "",
        show: Callable[[View], None] = lambda view: None,
        needs_word: bool = False,
        valid: bool = True,
    ) -> None:
        """With `needs_word`, start-up weights answer only once a publisher has confirmed them."""
        self._address, self._show, self._needs_word = address, show, needs_word
        self._lock, self._has_publisher = threading.Lock(), not address.startswith(STORE_SCHEMES)
        self._valid, self._synced = valid, False
        self._resuming = False  # it has new weights, and the engine has yet to serve them
        self._withheld: str | None = None  # why nothing may answer before the next commit
        self._missed: deque[Label] = deque(maxlen=MISSED_LABELS)  # published since it last held the newest
        self.view = View()
        with self._lock:
            self._change()

    def look(self) -> View:
        """The current view, once `show` has heard of it."""
        with self._lock:
            return self.view

    def connect(self) -> None:
        self.disconnect()  # a new connection may come before the loss of the last was seen
        with self._lock:
            log.info("Found the %s at %s.", "publisher" if self._has_publisher else "store", self._address)
            self._change(connected=True)

    def disconnect(self) -> None:
        with self._lock:
            if self.view.connected:
                self._change(connected=False)
                held = "its start-up weights" if self.view.version is None else f"version {self.view.version!r}"
                state = "answers nothing" if self.view.refusal else f"goes on serving {held}"
                lost, plan = ("publisher", "redials") if self._has_publisher else ("store", "tries again")
                log.info("Lost the %s at %s. The replica %s, and %s.", lost, self._address, state, plan)

    def leave(self) -> None:
        with self._lock:
            self._change(connected=False)

    def hear(self, current: Label | None) -> None:
        """Notes the newest published version. None does not take back what an earlier publisher has published."""
        with self._lock:
            if current is None:
                self._change(told=True)
                return
            if current == self.view.version:
                self._missed.clear()
            else:
                self._missed.append(current)
            self._change(told=True, newest=current)

    def withhold(self, reason: str) -> None:
        """Refuses requests until the next commit, even if the engine holds a version."""
        with self._lock:
            self._withheld = printable(reason)
            self._change(told=True)

    def confirm(self) -> None:
        """Lets a version from a store answer, since it is the publisher's newest or the publisher is out of reach."""
        with self._lock:
            if self.view.catching_up:
                self._synced |= self._valid
                self._change(catching_up=False)

    def hold(self, version: Label | None) -> None:
        """Notes the version that the engine has, or None for the weights that it started with."""
        with self._lock:
            self._change(version=version)

    def commit(self, version: Label, is_stored: bool = False) -> None:
        """Notes a commit. Labels have no order, so its version counts as the newest unless another came after it."""
        with self._lock:
            self._resuming, self._withheld = True, None
            newest = self.view.newest if is_stored or version in self._missed else version
            if newest == version:
                self._missed.clear()
            catching_up = is_stored and self._has_publisher and not self._synced
            self._change(version=version, newest=newest, told=True, catching_up=catching_up)

    def resume(self) -> None:
        """Notes that the engine serves what it holds. Only now may requests be let through to it."""
        with self._lock:
            self._valid, self._resuming = True, False
            self._synced |= self.view.version is not None and not self.view.catching_up
            self._change()

    def halt(self) -> None:
        with self._lock:
            self._valid = self._resuming = False
            self._change(version=None)

    def fail(self, error: str, cause: Exception | None = None) -> None:
        error = printable(error)
        log.error("%s", error, exc_info=cause)
        with self._lock:
            self._change(last_error=error[:ERROR_CHARACTERS])

    def _change(self, **fields: object) -> None:
        view = msgspec.structs.replace(self.view, **fields)
        view = msgspec.structs.replace(view, refusal=self._refusal(view))
        if view.refusal and view.refusal != self.view.refusal:
            log.log(logging.WARNING if self._needs_word else logging.INFO, "Requests are refused. %s", view.refusal)
        elif self.view.refusal and not view.refusal:
            log.info("Requests are answered.")
        self.view = view
        self._show(view)

    def _refusal(self, view: View) -> str | None:
        if self._resuming:
            return self.view.refusal
        if self._withheld:
            return self._withheld
        if not self._valid:
            return f"{NO_WEIGHTS} {START_TRAINER}" if self._needs_word and not self._synced else NO_WEIGHTS
        if self._synced:
            return None
        if view.catching_up:
            return (
                f"It has version {view.version!r} from the store, and will answer once it is known to have the newest "
                f"of the publisher at {self._address}, or that is out of reach."
            )
        if view.newest is not None:
            whose = "the publisher's" if self._has_publisher else "its"
            return (
                f"Version {view.newest!r} has been published at {self._address}, and this replica still has its "
                f"start-up weights. It will answer after its first sync. If that does not come, see {whose} log."
            )
        if self._needs_word and not view.told:
            return (
                f"No publisher at {self._address} has said yet which weights are current. "
                f"{START_TRAINER} {SERVE_ANYWAY}"
            )
        return None
