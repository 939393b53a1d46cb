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
    """Yields the modules that a user calls: this one, or its children if it has no `forward` of its own."""
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _entries(child)


class _GatedForward:
    """A module's `forward` behind the gate. A pair of hooks would miss the end of a pass cut short by Ctrl-C."""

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
        """Leaves the gate out of a copy or pickle of the module, which is not attached."""
        return functools.partial, (self.inner,)


class ForwardGate:
    """Admits any number of forward passes, or one commit. A waiting commit goes before new passes."""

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
            if isinstance(left, _GatedForward) and (left.gate.halted or left.gate.is_inherited):  # an earlier gate's
                self.halted |= left.gate.halted or left.gate._shut
                left.gate._unwrap(entry)
            vars(entry)["forward"] = _GatedForward(self, entry)

    def check_copy(self) -> None:
        """In a forked child, raises unless the module could answer at the moment of the fork."""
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
        """Holds new passes back, and waits for running ones to end. `check` may raise to give up waiting."""
        deadline = time.monotonic() + DRAIN_S
        with self._turn:
            self._shut = True
            while not self._turn.wait_for(lambda: not self._depths, CHECK_S):
                check()
                if time.monotonic() > deadline:
                    raise DeadlineError(f"A forward pass did not end within {DRAIN_S:g} s. Publish again once it has.")

    def open(self, halted: bool = False) -> None:
        with self._turn:
            self._shut, self.halted = False, halted
            self._turn.notify_all()

    def remove(self) -> None:
        """Gives the module its own `forward` back. A halted gate stays, until the next gate takes over."""
        self.refusal = None  # another library may have wrapped the stand-in, which then stays
        if not self.halted:
            for entry in self._entries:
                self._unwrap(entry)

    def _unwrap(self, entry: nn.Module) -> None:
        forward = vars(entry).get("forward")
        if isinstance(forward, _GatedForward) and forward.gate is self:
            del vars(entry)["forward"]
            if forward.own:
                vars(entry)["forward"] = forward.own


def _mark_inherited() -> None:
    for gate in _gates:
        gate.is_inherited = True


_gates = weakref.WeakSet[ForwardGate]()
os.register_at_fork(after_in_child=_mark_inherited)
