"""What the self-test checks. Each check relies only on those before it, so the first to fail names the fault."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ckptsync.engines.settings import InFlight
from ckptsync.engines.vllm.settings import vllm_args
from ckptsync.selftest.engine import PROMPT, Observation, OpenRequest, ThreadedEngine, logprobs_of, observe
from ckptsync.selftest.models import POSITIONS, TinyModel, quantized, save_versions
from ckptsync.selftest.trial import Trial, require, require_same
from ckptsync.selftest.witness import FAULT

ARGS: dict[str, Any] = dict(
    skip_tokenizer_init=True,
    max_model_len=POSITIONS,
    max_num_seqs=4,
    max_num_batched_tokens=512,
    kv_cache_memory_bytes=64 << 20,
    enable_prefix_caching=True,
    worker_extension_cls="ckptsync.selftest.witness.Witness",
    use_tqdm_on_load=False,
    disable_log_stats=True,
)
GPU_ARGS: dict[str, Any] = dict(
    # Without torch.compile and autotuning, which may choose other kernels from one start to the next.
    compilation_config=dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY"),
    enable_flashinfer_autotune=False,
    gpu_memory_utilization=0.02,  # beside a cache of fixed size, only the share that must be free
)
CARRYING_ON: tuple[InFlight, ...] = ("recompute", "keep")  # the settings under which a request outlives a commit
PAGE = 64  # tokens: a multiple of the page size of every attention backend that these models get
LAG = 16  # tokens that may be on their way from the engine


def check_model(model: TinyModel, folder: Path, on_cpu: bool, engine_args: dict[str, Any]) -> Iterator[str]:
    """Runs all checks on one model, and yields each one's name before it runs. One engine is up at a time."""
    args = ARGS | ({} if on_cpu else GPU_ARGS)
    args["kv_cache_dtype"] = "fp8" if model.fp8_kv else "auto"
    args |= engine_args

    yield "cold start"
    versions = save_versions(model, folder)
    cold = cold_start(versions.base, args)

    yield "live start"
    with contextlib.closing(ThreadedEngine(**vllm_args(quantized(versions.far), **args))) as engine:
        trial = Trial(engine, versions, cold)
        if not (on_cpu or engine_args.keys() & {"enforce_eager", "compilation_config"}):
            require(trial.graphs, "vLLM captured no CUDA graph.")
        yield "reload"
        check_reload(trial)
        yield "patch"
        check_patch(trial)
        yield "labels"
        for in_flight in CARRYING_ON:
            check_labels(trial, in_flight)
        yield "prefix cache"
        for in_flight in CARRYING_ON:
            check_prefix_cache(trial, in_flight)
        check_kept_request_caches_nothing(trial)
        yield "undo"
        check_undo(trial)
        if versions.rescaled is None:
            return
        yield "kv scales"
        rescaled = change_kv_scales(trial, versions.rescaled)
    if rescaled:
        cold_rescaled = cold_start(versions.rescaled, args)
        require(cold_rescaled.logprobs != cold.logprobs, "vLLM computes the same with other kv scales.")
        require_same(rescaled, cold_rescaled, "After a change of kv scales")


def cold_start(version: Path, args: dict[str, Any]) -> Observation:
    """Observes stock vLLM, with no setting of ckptsync's, after a start from `version`."""
    with contextlib.closing(ThreadedEngine(model=str(quantized(version)), **args)) as engine:
        first, second = observe(engine), observe(engine)
    require(
        first.logprobs == second.logprobs,
        "Stock vLLM gives two answers to one prompt here, or NaN, so nothing can be compared with it.",
    )
    return first


def check_reload(trial: Trial) -> None:
    require(trial.observe().logprobs != trial.cold.logprobs, "Unrelated weights compute the same logprobs.")
    with trial.following():
        trial.publish(trial.versions.base, "reload")
        trial.require_base("After a reload")


def check_patch(trial: Trial) -> None:
    """Checks a patch in each direction against a load of its version, or the two could hide each other's fault."""
    versions = trial.versions
    with trial.following():
        trial.publish(versions.far)
        trial.publish(versions.near, "reload")
        reloaded = trial.observe()
        require(reloaded.logprobs != trial.cold.logprobs, "A small step leaves the logprobs as they were.")
        trial.publish(versions.base, "patch")
        trial.require_base("After a patch")
        trial.publish(versions.near, "patch")
        require_same(trial.observe(), reloaded, "After a second patch", "a reload of that version")


def _across_a_commit(trial: Trial, version: Path, tokens_after: int) -> tuple[Any, str]:
    """Commits `version` under a running request. Returns that request's output, and the version's label."""
    request = OpenRequest(trial.engine, POSITIONS - len(PROMPT))
    label = trial.publish(version)
    request.advance(tokens_after + LAG)
    return request.stop(), label


def check_labels(trial: Trial, in_flight: InFlight) -> None:
    """Checks that the tokens that carry the old label are exactly those that the old weights made."""
    when = f"With in-flight setting {in_flight!r}"
    with trial.following(in_flight):
        old = trial.publish(trial.versions.base)
        trial.require_label(old, "After a commit")
        trial.engine.reset_prefix_cache()
        output, new = _across_a_commit(trial, trial.versions.far, tokens_after=1)
        spans = output.outputs[0].weight_versions
        labels = [span.version for span in spans]
        require(labels == [old, new], f"{when}, a request that ran from {old} into {new} is labelled {labels}.")

        boundary, found = spans[1].start, logprobs_of(output)
        trial.publish(trial.versions.base)
        trial.engine.reset_prefix_cache()
        undisturbed = logprobs_of(trial.complete(max_tokens=boundary + 1))
        require(found[:boundary] == undisturbed[:boundary], f"{when}, a token of the new weights has the old label.")
        require(found[boundary] != undisturbed[boundary], f"{when}, a token of the old weights has the new label.")


def check_prefix_cache(trial: Trial, in_flight: InFlight) -> None:
    when = f"With in-flight setting {in_flight!r}"
    with trial.following(in_flight):
        trial.publish(trial.versions.far)
        trial.complete()
        require(trial.complete().num_cached_tokens, f"{when}, a repeated prompt does not hit the prefix cache.")
        trial.publish(trial.versions.base)
        output = trial.complete()
        require(
            not output.num_cached_tokens and logprobs_of(output) == trial.cold.logprobs,
            f"{when}, a request after a commit used cache that the old weights had made.",
        )


def check_kept_request_caches_nothing(trial: Trial) -> None:
    """Checks that no request reuses a kept one's cache, which rests on the old weights."""
    with trial.following("keep"):
        trial.publish(trial.versions.far)
        output, _ = _across_a_commit(trial, trial.versions.base, tokens_after=2 * PAGE + 1)
        kept = output.outputs[0]
        history = [*PROMPT, *kept.token_ids]
        # A hit ends at the first missing page, so this turn leads up to those that were filled after the commit.
        turn = history[: len(PROMPT) + kept.weight_versions[-1].start + PAGE]
        trial.complete(turn, 1)
        require(
            trial.complete(history, 1).num_cached_tokens <= len(turn),
            "With in-flight setting 'keep', a later request used the cache of one that ran across a commit.",
        )


def check_undo(trial: Trial) -> None:
    versions = trial.versions
    with trial.following():
        label = trial.publish(versions.base)
        for version, commit in [(versions.near, "patch"), (versions.far, "reload")]:
            trial.engine.collective_rpc("fail_next_commit", (0,))
            refusal = trial.refusal_of(version)
            require(FAULT in (refusal or ""), f"A {commit} that was made to fail ended with: {refusal or 'success.'}")
            trial.require_base(f"After a {commit} that failed")
            trial.require_label(label, f"After a {commit} that failed")
        trial.publish(versions.near)
        trial.publish(versions.base, "patch")
        trial.require_base("After the commits that followed an undo")


def change_kv_scales(trial: Trial, rescaled: Path) -> Observation | None:
    """Publishes other kv scales and observes. Returns None if captured graphs rightly made it refuse."""
    with trial.following():
        label = trial.publish(trial.versions.base)
        if (refusal := trial.refusal_of(rescaled)) is None:
            return trial.observe()
        require(trial.graphs and "CUDA graph" in refusal, f"A change of kv scales failed: {refusal}")
        trial.require_base("After a refused change of kv scales")
        trial.require_label(label, "After a refused change of kv scales")
        return None
