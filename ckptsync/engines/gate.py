"""Keeps a plain module's forward passes and its commits apart."""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ckptsync.errors import DeadlineError, ReplicaError

DRAIN_S = 600.0
CHECK_S = 0.05


def _entries(module: nn.Module) -> Iterator[nn.Module]:
    """What a user calls: the module, or the members of a mere container."""
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _entries(child)


class _GatedForward:
    """Stands in for `forward`. A pair of hooks would miss the end of a pass that Ctrl-C cuts short."""

    def __init__(self, gate: "ForwardGate", module: nn.Module) -> None:
        self.own = vars(module).get("forward")  # another library's stand-in, if any
        self.inner = self.own or functools.partial(type(module).forward, module)
        self.gate, self.__wrapped__ = gate, module.forward  # for those who inspect its signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.gate.is_inherited:
            self.gate.check_copy()
            return self.inner(*args, **kwargs)
        self.gate.enter()
        try:
            return self.inner(*args, **kwargs)
        finally:
            self.gate.leave()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of the module is not attached, and runs its own forward."""
        return functools.partial, (self.inner,)


class ForwardGate:
    """Any number of forward passes, or one commit. A waiting commit goes before new passes."""

    def __init__(self, module: nn.Module) -> None:
        self._turn = threading.Condition()
        self._depths: dict[int, int] = {}  # of the threads that are inside a forward pass
        self._shut = self.halted = False
        self.refusal: str | None = None  # why the weights, though whole, must not answer
        self.is_inherited = False  # by a forked child, which has none of the threads that could open it
        _gates.add(self)
        self._entries = list(dict.fromkeys(_entries(module)))
        for entry in self._entries:
            left = vars(entry).get("forward")
            if isinstance(left, _GatedForward) and (left.gate.halted or left.gate.is_inherited):
                self.halted |= left.gate.halted or left.gate._shut
                left.gate._unwrap(entry)
            vars(entry)["forward"] = _GatedForward(self, entry)

    def check_copy(self) -> None:
        if self._shut or self.halted or self.refusal:
            raise ReplicaError(
                "This process was forked while the module was in a commit or could not answer, and no sync reaches "
                "its copy. Call attach() in this process, or fork after the sync."
            )

    def enter(self) -> None:
        thread = threading.get_ident()
        with self._turn:
            if thread not in self._depths and not self._turn.wait_for(lambda: not self._shut, 2 * DRAIN_S):
                raise DeadlineError(
                    f"A commit has held up this forward pass for {2 * DRAIN_S:g} s, so it did not run. "
                    "See the ckptsync log, and check the module's device."
                )
            if self.halted:
                raise ReplicaError("A sync failed and could not be undone, so the weights are mixed. Publish again.")
            if self.refusal and thread not in self._depths:
                raise ReplicaError(self.refusal)
            self._depths[thread] = self._depths.get(thread, 0) + 1

    def leave(self) -> None:
        with self._turn:
            if (depth := self._depths.pop(threading.get_ident())) > 1:
                self._depths[threading.get_ident()] = depth - 1
            self._turn.notify_all()

    def inside(self) -> bool:
        return threading.get_ident() in self._depths

    def shut(self, check: Callable[[], None]) -> None:
        limit_s, began = DRAIN_S, time.monotonic()
        with self._turn:
            self._shut = True
            while not self._turn.wait_for(lambda: not self._depths, CHECK_S):
                check()
                if time.monotonic() - began > limit_s:
                    raise DeadlineError(f"A forward pass did not end within {limit_s:g} s. Publish again once it has.")

    def open(self, halted: bool = False) -> None:
        with self._turn:
            self._shut, self.halted = False, halted
            self._turn.notify_all()

    def remove(self) -> None:
        """A halted gate stays, and passes that state on to the module's next one."""
        self.refusal = None  # another library may have wrapped the stand-in, which then stays
        for entry in self._entries if not self.halted else ():
            self._unwrap(entry)

    def _unwrap(self, entry: nn.Module) -> None:
        if isinstance(forward := vars(entry).get("forward"), _GatedForward) and forward.gate is self:
            del vars(entry)["forward"]
            if forward.own:
                vars(entry)["forward"] = forward.own


def _mark_inherited() -> None:
    for gate in _gates:
        gate.is_inherited = True


_gates = weakref.WeakSet[ForwardGate]()
os.register_at_fork(after_in_child=_mark_inherited)
