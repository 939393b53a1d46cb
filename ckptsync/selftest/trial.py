"""A live engine, the ways to sync it, and the oracle: it must equal a cold start from the version that it serves."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ckptsync.engines.attach import attach
from ckptsync.engines.settings import InFlight
from ckptsync.errors import SyncError, listed
from ckptsync.publish.publisher import Publisher
from ckptsync.selftest.engine import OBSERVED_TOKENS, PROMPT, Observation, ThreadedEngine, greedy, observe
from ckptsync.selftest.models import Versions


class CheckError(SyncError, AssertionError):
    """An engine did not behave as ckptsync promises."""


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise CheckError(complaint)


def _differing(ranks: list[dict[str, Any]], others: list[dict[str, Any]]) -> list[str]:
    pairs = zip(ranks, others, strict=True)
    return sorted({name for own, other in pairs for name, _ in own.items() ^ other.items()})


def require_same(found: Observation, wanted: Observation, when: str, reference: str = "a cold start") -> None:
    names = _differing(found.contents, wanted.contents)
    require(not names, f"{when}, the engine differs from {reference} in {listed(names, 3)}.")
    require(
        found.logprobs == wanted.logprobs,
        f"{when}, the engine has the tensors of {reference}, but computes other logprobs.",
    )


class Trial:
    """A live engine under test. `cold` is what stock vLLM holds and computes after a start from `versions.base`."""

    def __init__(self, engine: ThreadedEngine, versions: Versions, cold: Observation) -> None:
        self.engine, self.versions, self.cold = engine, versions, cold
        observe(engine)  # the first forward pass may make tensors
        self._addresses = engine.collective_rpc("addresses")
        self.graphs = sum(engine.collective_rpc("graphs_captured"))
        self._labels = (f"v{number}" for number in itertools.count(1))

    @contextlib.contextmanager
    def following(self, in_flight: InFlight = "recompute") -> Iterator[None]:
        with (
            Publisher("tcp://127.0.0.1:0") as self._publisher,
            attach(self.engine.target, self._publisher.address, in_flight=in_flight, commit="auto") as self._replica,
        ):
            yield

    def publish(self, version: Path, commit: str | None = None) -> str:
        """Publishes `version`, and returns its label. `commit` is the kind of commit that it must get."""
        label = next(self._labels)
        report = self._publisher.publish(version, label)
        if commit == "patch":
            require(report.commit == "patch", f"A small step was not patched: {report.commit_reason}.")
        if commit == "reload":
            require(report.commit == "reload", "A step that changes every weight was not reloaded.")
        return label

    def refusal_of(self, version: Path) -> str | None:
        """Publishes `version`, and returns the error, if there is one."""
        try:
            self.publish(version)
        except SyncError as error:
            return str(error)
        return None

    def complete(self, tokens: list[int] = PROMPT, max_tokens: int = OBSERVED_TOKENS) -> Any:
        """Runs one request. Unlike `observe`, it leaves the prefix cache alone."""
        return self.engine.generate([{"prompt_token_ids": tokens}], greedy(max_tokens))[0]

    def observe(self) -> Observation:
        """Observes the engine on an empty prefix cache, and checks that no tensor has moved under its graphs."""
        self.engine.reset_prefix_cache()
        found = observe(self.engine)
        moved = _differing(self.engine.collective_rpc("addresses"), self._addresses)
        require(not moved, f"A commit has moved {listed(moved, 3)} in memory.")
        require(sum(self.engine.collective_rpc("graphs_captured")) == self.graphs, "CUDA graphs were captured anew.")
        return found

    def require_base(self, when: str) -> None:
        require_same(self.observe(), self.cold, when)

    def require_label(self, label: str, when: str) -> None:
        found: dict[str, list[Any]] = {
            "the replica": [self._replica.version],
            "vLLM": [self.engine.get_weight_version()],
            "a new request": [span.version for span in self.complete().outputs[0].weight_versions],
        }
        for who, labels in found.items():
            require(labels == [label], f"{when}, {who} reports version {listed(list(map(str, labels)))}, not {label}.")
