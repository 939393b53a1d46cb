"""The one adaptation of every trainer that generates through TRL's `VLLMGeneration`."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from unittest import mock

import transformers
import trl
from trl.generation.vllm_generation import VLLMGeneration

from ckptsync.errors import InputError, UnsupportedError, shown
from ckptsync.formats.choices import Served, chosen
from ckptsync.integrations.trl.colocate_mode import ColocateMode
from ckptsync.integrations.trl.publishing import Publishing, new_tag
from ckptsync.integrations.trl.server_mode import ServerMode
from ckptsync.publish.publisher import Publisher
from ckptsync.publish.update import Report

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class Synced(_Trainer):
    """Makes a trainer of TRL's sync through ckptsync: `class MyTrainer(Synced, GOLDTrainer)`.

    It takes that trainer's arguments, and these:

    - `publisher`: the address that a server follows, or an open `Publisher`. Colocate mode needs none. An address is
      held only while the trainer trains or evaluates. A `Publisher` stays its owner's to close.
    - `store`: a store that keeps every version. A server may follow it in place of `publisher`.
    - `match`: whether to compute with the served weights while it trains or evaluates.
    - `format`: what a colocated engine holds, by default "fp8". With "bf16" nothing is quantized.
    - `engine_args`: further arguments for a colocated engine, as `ckptsync.vllm_args` takes them.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(Synced)]:
            raise InputError(
                f"Synced must come before the trainer among the bases of {cls.__name__}, or it does nothing."
            )

    def __init__(
        self,
        *args: Any,
        publisher: str | Publisher | None = None,
        store: str | None = None,
        match: bool = False,
        format: Served | None = None,
        engine_args: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._publishing = Publishing(self, publisher, store, match)
        start, adapted = VLLMGeneration._init_vllm, []
        engine_args = _engine_args(format, engine_args)

        def adapt(generation: Any) -> None:
            if generation.model is not self.model:  # a teacher's, say, which must not get the trainer's weights
                start(generation)
                return
            _adapt(self, generation, self._publishing, functools.partial(start, generation), engine_args)
            adapted.append(generation)

        # On the class, since some trainers import it only as they are made.
        with mock.patch.object(VLLMGeneration, "_init_vllm", adapt):
            super().__init__(*args, **kwargs)
        if not adapted:
            raise UnsupportedError(
                f"This {type(self).__name__} does not generate through TRL's VLLMGeneration, so ckptsync has nothing "
                "to sync. Set use_vllm=True in its config. If that is set, this trainer cannot be adapted."
            )

    @property
    def last_sync(self) -> Report | None:
        """What the latest sync did and cost."""
        return self._publishing.report

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._opened():
            output = super().train(*args, **kwargs)
            with self._publishing.finishing():  # TRL syncs only before rollouts, and none follow the last step
                self._publishing.publish(self.state.global_step, new_tag())
        return output

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._opened():
            return super().evaluation_loop(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.update(self._publishing.take_metrics())
        super().log(logs, *args, **kwargs)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        if not self._publishing.is_open:
            self._last_loaded_step = -1  # between calls, the weights can change while the step does not
        with self._publishing.opened():
            yield


class GRPOTrainer(Synced, trl.GRPOTrainer):
    """TRL's, with the arguments of `Synced`."""


class RLOOTrainer(Synced, trl.RLOOTrainer):
    """TRL's, with the arguments of `Synced`."""


class DistillationTrainer(Synced, trl.DistillationTrainer):
    """TRL's, with the arguments of `Synced`."""


def _engine_args(format: Served | None, given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not (given is None or isinstance(given, Mapping)):
        raise InputError(f"engine_args must be a dict of vLLM's engine arguments, not {shown(given)}.")
    if format is None:
        return dict(given or {})
    chosen(format, None)
    return {**(given or {}), "format": format}


def _adapt(trainer: Any, generation: Any, publishing: Publishing, start: Any, engine_args: dict[str, Any]) -> None:
    """In place of `start`, which is the generation's own `_init_vllm`."""
    publishing.check_readable(generation.model)
    mode: ServerMode | ColocateMode
    if generation.mode != "server":  # `start` refuses an unknown one
        mode = ColocateMode(trainer, generation, publishing, start, engine_args)
    elif engine_args:
        raise InputError(
            "format= and engine_args= are for colocate mode. Give a server its settings as flags of `ckptsync serve`."
        )
    else:
        mode = ServerMode(trainer, generation, publishing)
    generate = generation.generate

    @functools.wraps(generate)
    def prepare_and_generate(*args: Any, **kwargs: Any) -> Any:
        mode.prepare_rollouts()  # not every trainer syncs before its first rollouts
        return generate(*args, **kwargs)

    generation.sync_weights, generation.generate = mode.sync_weights, prepare_and_generate
