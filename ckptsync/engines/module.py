"""A plain `nn.Module`, as the agent drives it."""

from typing import Any

from torch import nn

from ckptsync.engines.gate import Gate
from ckptsync.engines.live_module import LiveModule
from ckptsync.quant.scheme import ScaleFormat
from ckptsync.receive.receiver import Receiver, Step, Vote
from ckptsync.wire.messages import Version


class ModuleEngine:
    def __init__(self, module: nn.Module, block: tuple[int, int], scale: ScaleFormat) -> None:
        live = LiveModule(module, block, scale)
        self._gate = Gate(module)
        if self._gate.halted:  # what the module holds is no version at all
            live.mirror.distrust()
        self._receiver = Receiver(live)
        self._receiver.hold_pointers()

    def step(self, step: Step, *args: Any) -> list[Vote]:
        return [self._receiver.step(step, *args)]

    def pause(self, recompute: bool) -> None:
        self._gate.shut()

    def resume(self, version: Version | None) -> None:
        self._gate.open()

    def halt(self) -> None:
        self._gate.open(halted=True)

    def needs_this_thread(self) -> bool:
        return self._gate.inside()

    def release(self) -> None:
        self._gate.remove()
