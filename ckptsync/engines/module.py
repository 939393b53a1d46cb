"""A plain `nn.Module`, as the agent drives it."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ckptsync.engines.gate import ForwardGate
from ckptsync.engines.live_module import LiveModule
from ckptsync.formats.scheme import ScaleFormat
from ckptsync.replica.commit import Committer, Step, Vote
from ckptsync.replica.standing import View
from ckptsync.transport.messages import Label


class ModuleEngine:
    def __init__(self, module: nn.Module, block: tuple[int, int], scale: ScaleFormat) -> None:
        live = LiveModule(module, block, scale)
        self._gate = ForwardGate(module)
        try:
            if self._gate.halted:  # what the module holds is no version at all
                live.mirror.distrust()
            self._receiver = Committer(live)
            self._receiver.hold_pointers()
        except BaseException:
            self._gate.remove()
            raise

    def heed(self, view: View) -> None:
        """Refuses forward passes while the module is not yet synced, if the replica's standing says so.

        A module that has just been synced need not wait for the standing: the gate holds passes until the commit ends.
        """
        self._gate.refusal = view.refusal if view.version is None or view.catching_up else None

    def step(self, step: Step, *args: Any) -> list[Vote]:
        return [self._receiver.step(step, *args)]

    def pause(self, recompute: bool, check: Callable[[], None]) -> float:
        self._gate.shut(check)
        return 0.0

    def resume(self, version: Label | None) -> None:
        self._gate.open()

    def halt(self) -> None:
        self._gate.open(halted=True)

    def needs_this_thread(self) -> bool:
        return self._gate.inside()

    def release(self) -> None:
        self._gate.remove()
