"""Keeps a plain module's forward passes and its commits apart."""

import threading
from collections.abc import Iterator
from typing import Any

from torch import nn

from ckptsync.errors import DeadlineError, ReplicaError

DRAIN_S = 600.0


def _entries(module: nn.Module) -> Iterator[nn.Module]:
    """What a user calls: the module, or the members of a mere container."""
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _entries(child)


class Gate:
    """Any number of forward passes, or one commit. A waiting commit goes before new passes."""

    def __init__(self, module: nn.Module) -> None:
        self._turn = threading.Condition()
        self._depths: dict[int, int] = {}  # of the threads that are inside a forward pass
        self._shut = self._halted = False

        # Functions rather than methods, which copy.deepcopy(module) would try to copy with their locks.
        def enter(*_: Any) -> None:
            self._enter()

        def leave(*_: Any) -> None:
            self._leave()

        self._hooks = []
        for entry in _entries(module):
            self._hooks.append(entry.register_forward_pre_hook(enter, prepend=True))
            self._hooks.append(entry.register_forward_hook(leave, always_call=True))

    def _enter(self) -> None:
        thread = threading.get_ident()
        with self._turn:
            if thread not in self._depths:
                self._turn.wait_for(lambda: not self._shut)
            if self._halted:
                raise ReplicaError("A sync failed and could not be undone, so the weights are mixed. Publish again.")
            self._depths[thread] = self._depths.get(thread, 0) + 1

    def _leave(self) -> None:
        with self._turn:
            if (depth := self._depths.pop(threading.get_ident(), 0)) > 1:
                self._depths[threading.get_ident()] = depth - 1
            self._turn.notify_all()

    def inside(self) -> bool:
        return threading.get_ident() in self._depths

    def shut(self) -> None:
        with self._turn:
            self._shut = True
            if not self._turn.wait_for(lambda: not self._depths, DRAIN_S):
                raise DeadlineError(f"A forward pass did not end within {DRAIN_S:g} s.")

    def open(self, halted: bool = False) -> None:
        with self._turn:
            self._shut, self._halted = False, halted
            self._turn.notify_all()

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
