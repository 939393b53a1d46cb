"""TRL's colocate mode: the rollouts come from an engine in each of the trainer's processes."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

from trl.generation import vllm_generation

from ckptsync.engines.vllm.settings import vllm_args
from ckptsync.errors import InputError, ReplicaError
from ckptsync.integrations.trl.publishing import Publishing, new_tag


class ColocateMode:
    """Starts the engine of a `VLLMGeneration`, and syncs for it. `start` is TRL's own `_init_vllm`."""

    def __init__(
        self, trainer: Any, generation: Any, publishing: Publishing, start: Callable[[], None], args: dict[str, Any]
    ) -> None:
        self._trainer, self._generation, self._publishing = trainer, generation, publishing
        make_llm = getattr(vllm_generation, "LLM", None)  # if there is no vLLM, `start` says so

        def make_target(**trl_args: Any) -> Any:
            assert make_llm
            trl_args.pop("weight_transfer_config", None)
            return make_llm(**vllm_args(**trl_args | args))

        with mock.patch.object(vllm_generation, "LLM", make_target, create=True):
            start()
        llm = generation.llm
        llm.generate, llm.chat = (
            self._checking(llm.generate),
            self._checking(llm.chat),
        )  # a `rollout_func` may call them
        publishing.send_to_engine(llm)

    def sync_weights(self) -> None:
        self._wake_weights()  # first, so that the sync writes them, and a failure is undone and raised on every rank
        self._publishing.publish(self._trainer.state.global_step, new_tag())

    def prepare_rollouts(self) -> None:
        """Within a step, an engine that has slept needs no sync: it takes its weights back from its mirror."""
        publishing = self._publishing
        is_current = publishing.is_open and publishing.step == self._trainer.state.global_step
        if is_current:
            self._wake_weights()
        elif publishing.step is None or self._generation._llm_weights_sleeping:
            self.sync_weights()

    def _wake_weights(self) -> None:
        generation = self._generation
        if generation._llm_weights_sleeping:
            vllm_generation.empty_cache()  # the trainer's idle memory
            generation.llm.wake_up(tags=["weights"])
            generation._llm_weights_sleeping = False

    def _checking(self, sample: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        """Makes a method of the engine hand on only tokens that the latest version wrote."""

        @functools.wraps(sample)
        def checked(*args: Any, **kwargs: Any) -> list[Any]:
            if not (report := self._publishing.report):
                raise InputError(
                    "The engine has none of this trainer's weights yet. Call vllm_generation.sync_weights()."
                )
            results = sample(*args, **kwargs)
            if others := _versions_of(results) - {report.version}:
                raise ReplicaError(
                    f"The engine sampled from version {', '.join(sorted(map(repr, others)))}, though the trainer "
                    f"published {report.version!r}. No such rollout was used. Publish only through the trainer."
                )
            return results

        return checked


def _versions_of(results: list[Any]) -> set[str | None]:
    """The versions that wrote these tokens. None stands for tokens that came without one."""
    versions: set[str | None] = set()
    for completion in (completion for result in results for completion in result.outputs if completion.token_ids):
        versions |= {span.version for span in completion.weight_versions or ()} or {None}
    return versions
