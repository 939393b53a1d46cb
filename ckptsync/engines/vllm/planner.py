"""Working out, while the engine serves, which live bytes a reload of the staged mirror would change."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptsync.device.arena import DENSE, Arena, capacity, device_budget
from ckptsync.device.checksums import Checksums
from ckptsync.device.patch import Edits, Patch, can_patch, edits_between, flat_bytes, storage_bytes
from ckptsync.engines.routes import Routes
from ckptsync.engines.vllm.kv_scales import KvScales, is_kv_scale
from ckptsync.engines.vllm.layouts import MLA_DERIVED, Layouts, NoPatchError, study
from ckptsync.engines.vllm.placement import Placement
from ckptsync.engines.vllm.rehearsal import Load, rehearse, scratch_bytes
from ckptsync.errors import UnsupportedError, describe
from ckptsync.receive.mirror import Mirror

RELOAD_OVERHEAD_BYTES = 2 << 20  # even an empty reload takes longer than copying these
TOO_DENSE = "too many bytes changed for a patch"

Forms = dict[tuple[str, str], torch.Tensor]  # by module and attribute


def checkpoint_forms(model: nn.Module, placement: Placement) -> Forms:
    """The tensors that a reload writes. Call it while they are in checkpoint layout."""
    parts: list[Any] = [*placement.copies, *placement.fine_scales]
    places = dict.fromkeys((part.module, part.tensor) for part in parts)
    owners = {module: model.get_submodule(module) for module, _ in places}
    return {(m, name): getattr(owners[m], name).data for m, name in places if not is_kv_scale(owners[m], name)}


class Planner:
    def __init__(
        self,
        model: nn.Module,
        mirror: Mirror,
        placement: Placement,
        forms: Forms,
        kv_scales: KvScales,
        device: torch.device,
        arena: Arena | None,
    ) -> None:
        """Call it right after a reload."""
        self._model, self._mirror, self._kv_scales, self._device = model, mirror, kv_scales, device
        self._untraced = placement.untraced
        self._arena, self._stream = arena, arena.stream if arena else None
        self._capacity = capacity(len(mirror.data) + RELOAD_OVERHEAD_BYTES)
        self._forms: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for (module, name), form in forms.items():
            self._forms[module][name] = form

        numbers = {piece: number for number, piece in enumerate(mirror.needs.slices)}
        self._kv_slices = {number for piece, number in numbers.items() if piece.role == "kv_scale"}
        self._copies = [copy for copy in placement.copies if copy.piece.role != "kv_scale"]
        self._pairs = [(c.live, c.part(mirror.bytes_of(numbers[c.piece])).view(c.live.shape)) for c in self._copies]
        self._routes = Routes(mirror, self._pairs)
        self._copies_of: dict[str, list[int]] = defaultdict(list)
        for number, copy in enumerate(self._copies):
            self._copies_of[copy.module].append(number)
        self._fine_scales: dict[str, list[Any]] = defaultdict(list)
        for fine in placement.fine_scales:
            mirrored = [piece.scales(mirror.bytes_of(numbers[piece])) for piece in fine.pieces]
            self._fine_scales[fine.module].append((fine, mirrored))

        derived = {
            (name, attribute): getattr(module, attribute).data
            for name, module in model.named_modules()
            for attribute in MLA_DERIVED
            if isinstance(getattr(module, attribute, None), torch.Tensor)
        }
        self._elsewhere = any(tensor.device != device for tensor in forms.values())
        spans = {t.untyped_storage().data_ptr(): (at, t) for at, t in (forms | derived).items() if t.device == device}
        self._names = [".".join(place) for place, _ in spans.values()]
        self._derived = [number for number, (place, _) in enumerate(spans.values()) if place in derived]
        self._checksums = Checksums([storage_bytes(tensor) for _, tensor in spans.values()], self._stream)

        self._layouts: Layouts | str = "the layouts have not been checked"
        self._scattered = np.zeros(len(self._copies), bool)  # the copies whose live bytes are the mirror's
        self._proven: set[object] = set()
        self._kv_state: object = None
        self.note_reload()

    def note_reload(self) -> None:
        if can_patch(self._device):
            self._checksums.take()
            self._kv_state = self._kv_scales.state()

    def note_patch(self, patch: Patch) -> None:
        self._checksums.follow(patch, self._derived)

    def check_layouts(self) -> None:
        """On the model's thread, while the model holds the mirror's version. That also compiles what `plan` runs."""
        try:
            with self._aside():
                self._layouts = self._known_layouts()
            empty = Patch([self._routes.edits([], self._scattered)], self._arena)
            empty.write()
            self._checksums.follow(empty)
        except NoPatchError as reason:
            self._layouts = str(reason)
        except Exception as error:
            self._layouts = f"checking the layouts failed: {describe(error)}"

    def _known_layouts(self) -> Layouts:
        if not can_patch(self._device) or self._elsewhere:
            raise NoPatchError("the weights are not all on one device that takes patches")
        if self._untraced:
            raise NoPatchError(f"vLLM's loader computes with {self._untraced[0].name}")
        layouts = study(self._model)
        self._scattered = np.array([c.tensor not in layouts.rehearsed.get(c.module, ()) for c in self._copies])
        if len(unrouted := np.flatnonzero(self._scattered & ~self._routes.routed)):
            raise NoPatchError(f"vLLM's loader converts or rearranges {self._copies[unrouted[0]].piece.name}")
        for module, forms in self._forms.items():
            layer, rehearsed = self._model.get_submodule(module), layouts.rehearsed.get(module, ())
            for name in forms.keys() - set(rehearsed):
                live = getattr(layer, name).data
                views = [forms[name], *([forms[name].T] if forms[name].dim() == 2 else [])]  # the same bytes either way
                if live.dtype != forms[name].dtype or not any(map(live.is_set_to, views)):
                    raise NoPatchError(f"{module}.{name} is in an unknown layout")
            if rehearsed and self._stream and (needed := scratch_bytes(forms[n] for n in rehearsed)) > device_budget():
                raise NoPatchError(f"rehearsing {module} needs CKPTSYNC_DEVICE_BYTES={needed} or more")
            kind = layouts.kernels.get(module), type(layer), *((name, form.shape) for name, form in forms.items())
            if kind not in self._proven:
                self._prove(module, layouts)
                self._proven.add(kind)
        return layouts

    def _prove(self, module: str, layouts: Layouts) -> None:
        """What is believed of a kernel must at least explain the bytes that one of its layers has now."""
        if not self._matches_mirror(module, layouts):
            raise NoPatchError(f"the live bytes of {module} are not what its kernel is known to make")

    def _matches_mirror(self, module: str, layouts: Layouts) -> bool:
        scattered = (self._pairs[number] for number in self._copies_of[module] if self._scattered[number])
        pairs = ((flat_bytes(live).cpu(), flat_bytes(mirrored)) for live, mirrored in scattered)
        return all(torch.equal(live, new) for live, new in itertools.chain(pairs, self._computed(module, layouts)))

    def audit(self) -> list[str]:
        """What has changed since the last commit and, where the layouts are known, what differs from the mirror."""
        if not can_patch(self._device):
            raise UnsupportedError(f"Weights on {self._device.type} cannot be checked.")
        wrong = self._drifted()
        if not wrong and not isinstance(layouts := self._layouts, str):
            with self._aside():
                wrong = [module for module in self._forms if not self._matches_mirror(module, layouts)]
        return wrong + ["the kv scales"] * (self._kv_scales.state() != self._kv_state)

    def _drifted(self) -> list[str]:
        return [self._names[number] for number in np.flatnonzero(self._checksums.drifted())]

    def _computed(self, module: str, layouts: Layouts) -> list[tuple[torch.Tensor, ...]]:
        """(live bytes, new bytes) of the module's tensors that are more than copies of the mirror."""
        fine_scales = [(f.tensor, f.live, f.gather(mirrored)) for f, mirrored in self._fine_scales.get(module, ())]
        if not (names := layouts.rehearsed.get(module)):
            return [(live.view(-1).view(torch.uint8), flat_bytes(new.to(live.device))) for _, live, new in fine_scales]
        own = (number for number in self._copies_of[module] if not self._scattered[number])
        loads: list[Load] = [(self._copies[number].tensor, *self._pairs[number]) for number in own]
        forms = {name: self._forms[module][name] for name in names}
        return rehearse(self._model.get_submodule(module), forms, loads + fine_scales)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """The same modes on either thread, so that torch.compile has no cause to compile beside a forward pass."""
        with torch.inference_mode(False), torch.no_grad():
            with self._stream.use() if self._stream else contextlib.nullcontext():
                yield

    def plan(self) -> tuple[Patch, list[Any]]:
        """The patch, and the modules whose hooks must run after it. It only reads the live model."""
        if isinstance(layouts := self._layouts, str):
            raise NoPatchError(layouts)
        positions, touched = self._changed_positions(), self._mirror.touched
        if self._kv_slices.intersection(touched):
            raise NoPatchError("a kv scale changed")
        if self._kv_scales.state() != self._kv_state:
            raise NoPatchError("the live kv scales are not those of the last commit")
        if drifted := self._drifted():
            raise NoPatchError(f"{drifted[0]} has changed since the last commit")

        edits: list[Edits] = [self._routes.edits(positions, self._scattered)]
        room, is_touched = self._capacity - len(edits[0].values), np.isin(self._routes.slices, touched)
        with self._aside():
            for module in {**layouts.rehearsed, **self._fine_scales}:
                for live, new in self._computed(module, layouts) if is_touched[self._copies_of[module]].any() else ():
                    if (found := edits_between(live, new, room)) is None:
                        raise NoPatchError(TOO_DENSE)
                    edits.append(found)
                    room -= len(found.values)
        return Patch(edits, self._arena), layouts.deriving if touched else []

    def _changed_positions(self) -> list[np.ndarray]:
        """In the mirror. Small tensors, such as a router's bias, often arrive whole."""
        (rewritten, positions), offsets = self._mirror.staged, self._mirror.needs.offsets
        whole = sum(offsets[number + 1] - offsets[number] for number in rewritten)
        if whole > DENSE * offsets[-1]:
            raise NoPatchError(f"{whole / offsets[-1]:.0%} of the bytes arrived whole, not as a delta")
        if whole + sum(map(len, positions)) > self._capacity:
            raise NoPatchError(TOO_DENSE)
        return [*positions, *(np.arange(offsets[number], offsets[number + 1]) for number in rewritten)]
