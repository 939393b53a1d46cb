"""Choosing, while the engine serves, which units a commit patches and which it reloads, and which hooks it runs."""

import contextlib
import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ckptsync.device.arena import Arena
from ckptsync.device.patch import Edits, Patch, Runs, can_patch, storage_bytes
from ckptsync.device.threads import run_split
from ckptsync.engines.vllm.hooks import MLA_DERIVED, Hooks, find_hooks
from ckptsync.engines.vllm.kv_scales import KvScales
from ckptsync.engines.vllm.placement import Placement
from ckptsync.engines.vllm.reloader import Reloader
from ckptsync.engines.vllm.slot import LoraSlot
from ckptsync.engines.vllm.translator import Translator, UnitBlocks
from ckptsync.engines.vllm.units import Unit, held_by, storage_of
from ckptsync.errors import UnsupportedError, describe
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.writer import NoPatchError

NO_HOOKS = Hooks(False, {})
RELOAD_OVERHEAD_BYTES = 2 << 20  # even an empty reload takes longer than copying these

log = logging.getLogger("ckptsync")


class PatchCommit(NamedTuple):
    """What a patch commit does: it writes the patch, then reloads the units `alone`, and then runs the hooks."""

    patch: Patch
    alone: list[Unit]
    loads: bool  # there are units to reload alone, or untraced tensors to load
    hooks: Hooks
    state: UnitBlocks  # of the units that it changes
    factors: np.ndarray | None = None  # the copies into the LoRA slot, which go whole, since a step changes most bytes
    leaves_base: bool = False  # only the LoRA slot is written

    @property
    def post_processes(self) -> bool:
        """Whether it runs code of vLLM's that may take memory or move tensors."""
        return bool(self.hooks.unknown) or any(unit.layers for unit in self.alone)


class Chooser:
    """Plans patch commits, and keeps the checksums that show whether the live model is still that of the last one.

    Make it right after a reload.
    """

    def __init__(
        self,
        model: nn.Module,
        mirror: Mirror,
        placement: Placement,
        units: list[Unit],
        slot: LoraSlot,
        reloader: Reloader,
        translator: Translator,
        kv_scales: KvScales,
        device: torch.device,
        arena: Arena | None,
    ) -> None:
        self._model, self._mirror, self._placement, self._units = model, mirror, placement, units
        self._translator, self._kv_scales, self._device, self._arena = translator, kv_scales, device, arena
        self._reloader, self._writer = reloader, reloader.writer
        self._kv_slices = [number for number, piece in enumerate(mirror.layout.slices) if piece.role == "kv_scale"]
        computed = set(placement.computed or ())
        self._computed = [unit for unit in units if not computed.isdisjoint(unit.forms)]

        forms = {place: form for unit in units for place, form in unit.forms.items()}
        derived = {
            (name, attribute): getattr(module, attribute).data
            for name, module in model.named_modules()
            for attribute in MLA_DERIVED
            if isinstance(getattr(module, attribute, None), torch.Tensor)
        }
        spans = {
            storage_of(t): (place, t) for place, t in (forms | derived | slot.tensors).items() if t.device == device
        }
        self._names = [".".join(place) for place, _ in spans.values()]
        self._span_numbers = {storage: number for number, storage in enumerate(spans)}
        self._derived = self._spans_of(derived.values())
        self._slot_spans = self._spans_of(slot.tensors.values())
        self._first_factor = len(placement.layout.slices)  # among the mirror's slices
        self._always_rewritten = self._derived + self._spans_of(forms[place] for place in computed)

        self._refusal: str | None = None  # why this model never takes a patch
        self._can_check = can_patch(device) and all(form.device == device for form in forms.values())
        if not self._can_check:
            self._refusal = "the weights are not all on one device that takes patches"
        elif placement.computed is None:
            self._refusal = f"vLLM's loader does not say what it computes from {placement.untraced[0].name}"
        self._hooks = NO_HOOKS
        self._unready: str | None = "the hooks have not been looked at"  # why it takes no patch for now
        self._hooked: dict[Unit, str] = {}  # the units that an unknown hook may rewrite
        self._alone: dict[Unit, str] = {}  # why each of these cannot be patched
        self._told: set[str] = set()
        self._state: UnitBlocks = {}  # of the last commit, for the units that a patch has needed so far
        self._kv_state: object = None
        if can_patch(device):
            self._writer.watch([storage_bytes(tensor) for _, tensor in spans.values()])
            self._kv_state = kv_scales.state()

    def _spans_of(self, tensors: Iterable[torch.Tensor]) -> list[int]:
        return [self._span_numbers[storage] for storage in map(storage_of, tensors) if storage in self._span_numbers]

    def note_reload(self) -> None:
        self._state = {}
        if can_patch(self._device):
            self._writer.settle()
            self._kv_state = self._kv_scales.state()

    def note_patch(self, work: PatchCommit) -> None:
        if work.hooks.unknown:  # it may have ended in a reload
            self._writer.settle(work.patch, range(len(self._names)))
        elif work.leaves_base:
            self._writer.settle(work.patch, self._slot_spans)
        else:
            reloaded = self._spans_of(form for unit in work.alone for form in unit.forms.values())
            self._writer.settle(work.patch, self._always_rewritten + self._slot_spans + reloaded)
        self._state = {unit: own for unit, own in (self._state | work.state).items() if unit not in work.alone}

    def expect_patches(self) -> None:
        """Finds the model's hooks, and the units that cannot be patched. Call it on the model's thread."""
        if self._refusal:
            return
        try:
            self._hooks, self._hooked = find_hooks(self._model), {}
            for name, module in self._hooks.unknown.items():
                reach = set(map(storage_of, held_by([module])))
                under = (unit for unit in self._units if not reach.isdisjoint(map(storage_of, unit.forms.values())))
                reason = f"{name or 'the model'} ({type(module).__name__}) has an unknown post-load hook"
                self._hooked |= dict.fromkeys(under, reason)
            self._alone, self._unready = self._translator.unproven | self._hooked, None
        except Exception as error:
            self._unready = f"getting ready for patches failed: {describe(error)}"

    def audit(self) -> list[str]:
        """Names what has changed since the last commit, or differs from the mirror under a proven arrangement."""
        if not can_patch(self._device):
            raise UnsupportedError(f"Weights on {self._device.type} cannot be checked.")
        wrong = self._drifted()
        if not wrong and not self._refusal and not self._unready:
            slot = np.flatnonzero(self._writer.routes.slices >= self._first_factor)
            with self._on_side_stream():
                wrong = [u.name for u in self._units if u not in self._alone and not self._translator.matches(u)]
                if self._writer.differing(slot):
                    wrong.append("the LoRA slot")
        if self._have_kv_scales_drifted():
            wrong.append("the kv scales")
        return wrong

    def _drifted(self) -> list[str]:
        return [self._names[number] for number in np.flatnonzero(self._writer.drifted())]

    def _have_kv_scales_drifted(self) -> bool:
        return self._kv_scales.state() != self._kv_state

    def _on_side_stream(self) -> AbstractContextManager[Any]:
        return self._arena.stream.use() if self._arena else contextlib.nullcontext()

    def watch_hooks(self) -> None:
        """Takes checksums of the live model, just before unknown hooks run in the pause."""
        self._writer.settle()

    def hooks_stayed_within(self) -> bool:
        """Whether the unknown hooks wrote only inside their modules. If not, patches end for good."""
        strayed = self._writer.drifted()
        strayed[self._derived + self._spans_of(form for unit in self._hooked for form in unit.forms.values())] = False
        names = [self._names[number] for number in np.flatnonzero(strayed)]
        if self._have_kv_scales_drifted():
            names.append("the kv scales")
        if names:
            self._refusal = f"an unknown post-load hook writes to {names[0]}"
        return not names

    def plan(self) -> PatchCommit:
        """Plans the commit of what is staged, or raises `NoPatchError`. It writes nothing to the live model."""
        staged = self._mirror.touched
        slices, in_slot = np.split(staged, [staged.searchsorted(self._first_factor)])
        factors = None
        if len(in_slot):
            self._mirror.check(in_slot)  # since they are copied whole
            factors = np.flatnonzero(np.isin(self._writer.routes.slices, in_slot))
        if not len(slices) and self._can_check:
            self._check_kv_drift()
            self._check_drift()
            return PatchCommit(self._writer.patch([]), [], False, NO_HOOKS, {}, factors, leaves_base=True)
        if obstacle := self._refusal or self._unready:
            raise NoPatchError(obstacle)
        rewritten, positions = self._mirror.staged
        if factors is not None:
            end = self._mirror.layout.offsets[self._first_factor]
            rewritten, positions = rewritten[rewritten < self._first_factor], [own[own < end] for own in positions]
        positions = [*positions, self._writer.all_of(rewritten)]
        room = self._writer.room(positions, RELOAD_OVERHEAD_BYTES)
        if np.isin(self._kv_slices, slices).any():
            raise NoPatchError("a kv scale changed")
        self._check_kv_drift()

        touched = self._translator.touched(slices)
        due = dict.fromkeys([*touched, *self._computed, *self._hooked])
        rescaled = dict.fromkeys(self._translator.rescaled(slices), "its overall scale moved")
        self._check_share(rescaled | self._unpatchable(due))  # before the costly steps, which may find more
        self._check_drift()
        self._prepare([unit for unit in touched if unit not in self._alone and unit not in self._state])
        alone = rescaled | self._unpatchable(due)
        edits, state = self._translate([unit for unit in touched if unit not in alone], positions, room)
        reason = "it changed too much, or only the device can tell how it rounds a scale"
        alone |= {unit: reason for unit in touched if unit not in state and unit not in alone}
        self._check_share(alone)
        self._mirror.check(np.append(self._reloader.slices(alone), self._reloader.untraced_slices).astype(np.int64))
        self._warn_once({unit: reason for unit, reason in alone.items() if unit not in rescaled})
        loads = bool(alone or self._placement.untraced)
        return PatchCommit(self._writer.patch(edits), list(alone), loads, self._hooks, state, factors)

    def _unpatchable(self, units: Iterable[Unit]) -> dict[Unit, str]:
        return {unit: self._alone[unit] for unit in units if unit in self._alone}

    def _check_kv_drift(self) -> None:
        if self._have_kv_scales_drifted():
            raise NoPatchError("the live kv scales are not those of the last commit")

    def _check_drift(self) -> None:
        if drifted := self._drifted():
            raise NoPatchError(f"{drifted[0]} has changed since the last commit")

    def _check_share(self, alone: dict[Unit, str]) -> None:
        """Raises if over half of the model would be reloaded, since patching the rest then saves little."""
        untraced, half = self._placement.untraced, len(self._mirror.data) / 2
        if sum(piece.nbytes for piece in untraced) > half:
            raise NoPatchError(f"vLLM's loader computes with {max(untraced, key=lambda piece: piece.nbytes).name}")
        if sum(unit.nbytes for unit in alone) > half:
            largest = max(alone, key=lambda unit: unit.nbytes)
            raise NoPatchError(f"most layers cannot be patched, such as {largest.name}: {alone[largest]}")

    def _prepare(self, units: list[Unit]) -> None:
        """Reads and spot-checks units before their first patch. The proof was on just one layer of each kind."""
        if not units:
            return
        self._mirror.check(self._reloader.slices(filter(self._translator.has_blocks, units)))
        with self._mirror.as_accepted(), self._on_side_stream():
            for unit in units:
                state = self._translator.read_blocks(unit)
                if self._translator.passes_sample(unit, state):
                    self._state[unit] = state
                else:
                    self._alone[unit] = "its live bytes are not what layers of its kind hold"

    def _translate(
        self, units: list[Unit], positions: list[np.ndarray], room: int
    ) -> tuple[list[Edits | Runs], UnitBlocks]:
        """Returns these units' edits and new blocks, leaving out each unit that must be reloaded instead.

        That includes one whose codes or scales in the mirror are not what the last commit and these changes should
        give.
        """
        translator = self._translator
        changed = before = self._writer.routes.follow(positions)
        if any(map(translator.has_blocks, units)):
            with self._mirror.as_accepted():
                before = self._writer.routes.follow(positions)
                units = [unit for unit in units if translator.has_scales(unit, self._state[unit])]
        found, redone = {}, list[int]()

        def translate(start: int, stop: int) -> None:
            for unit in units[start:stop]:
                if own := translator.translate(unit, self._state[unit], changed, before, room - sum(redone)):
                    found[unit] = own
                    redone.append(own.redone_bytes)

        run_split(translate, len(units), sum(map(len, positions)))
        return [part for own in found.values() for part in own.edits], {u: own.blocks for u, own in found.items()}

    def _warn_once(self, alone: dict[Unit, str]) -> None:
        for unit, reason in alone.items():
            if reason not in self._told:
                self._told.add(reason)
                log.warning("Patch commits reload %s by itself, and layers like it: %s.", unit.name, reason)
