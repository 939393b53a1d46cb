"""Asking vLLM's own model, on the meta device, which layers to quantize and what its loader makes of a checkpoint.

A child process answers (`engines.vllm.survey`), so the caller imports no vLLM and starts no CUDA. Answers are kept in
the user's cache folder. Where there is no vLLM, or it cannot build the model, `rules` answer from the tensors' names.
"""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import translate
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash

from ckptsync import builds
from ckptsync.checkpoint import rules
from ckptsync.checkpoint.files import Shapes, shapes_of
from ckptsync.checkpoint.names import fused_by_name
from ckptsync.checkpoint.recipe import BLOCK_SIDES, UNSHARDED, Block, Recipe, Sharding
from ckptsync.checkpoint.stacks import find_stacks, split_headers
from ckptsync.child import LOCAL, Child
from ckptsync.errors import InputError
from ckptsync.formats.grouped import Grouped
from ckptsync.formats.scheme import SCALE_SUFFIX
from ckptsync.platforms import gpu_models
from ckptsync.vllm_release import may_run

Headers = Mapping[str, torch.Tensor]  # on the meta device

ASK = "CKPTSYNC_ASK_VLLM"  # 0 turns it off
ANSWER_S = 600
_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


class Blueprint(msgspec.Struct, frozen=True):
    """What vLLM needs to build a model."""

    config: dict[str, Any]  # a parsed config.json
    folder: str | None = None  # of the files that go with it
    trust_remote_code: bool = False
    engine_args: dict[str, Any] = {}  # those that choose the model's class


class Question(msgspec.Struct, frozen=True):
    subject: str  # a function of `survey`
    blueprint: Blueprint
    headers: dict[str, tuple[str, tuple[int, ...]]]  # a dtype and a shape
    block: Block | None = None
    kept: tuple[str, ...] = ()
    sharding: Sharding = UNSHARDED
    sides: tuple[int, ...] = BLOCK_SIDES  # of the blocks that the user may choose


class Answer(msgspec.Struct, frozen=True):
    result: Any = None
    refusal: str | None = None  # of the question's block, patterns or sharding
    unbuilt: str | None = None  # why vLLM has no model to go by


class Review(msgspec.Struct, frozen=True):
    """What vLLM's loader makes of a checkpoint. Among experts that are alike, only the first and last are named."""

    unbuilt: str | None = None  # why nothing could be checked
    rejected: dict[str, str] = {}  # tensors on which it fails, and how
    misshapen: dict[str, str] = {}  # tensors that it crops or rejects for their shape, and the parameter with its own
    untraceable: list[str] = []  # tensors of which nothing is known
    ignored: list[str] = []  # tensors that it passes over
    unfilled: list[str] = []  # vLLM's parameters that the checkpoint does not fill, in modules with no other fault
    mislabelled: list[str] = []  # tensors that are FP8 where vLLM's layer is not, or the reverse


class UnbuiltError(Exception):
    """vLLM could not be asked. The message says why, as a clause."""


def recipe_for(
    blueprint: Blueprint,
    headers: Headers,
    block: Block | None = None,
    keep: Sequence[str] = (),
    sharding: Sharding = UNSHARDED,
    is_written: bool = True,
    grouped: Grouped | None = None,
) -> Recipe:
    """Chooses which weights of an unquantized checkpoint become FP8, and refuses a `sharding` that cuts blocks.

    Stacks of experts are named as their split matrices. `keep` has glob patterns of tensors to leave as they are. A
    `grouped` format takes the layers that block FP8 would, in square blocks as wide as its groups.

    Without vLLM, a recipe that `is_written` to files is refused for a model that the rules do not understand. One for
    an engine is not, since the engine quantizes whatever its layers hold in FP8.
    """
    sides: tuple[int, ...] = BLOCK_SIDES
    if grouped:
        block, sides = (grouped.group, grouped.group), grouped.groups[::-1]
    served = split_headers(headers)
    kept = _kept(headers, served, keep)
    stand_ins = _stand_ins(served, kept)
    few = {name: served[name] for name in stand_ins.values()}
    kept &= few.keys()
    try:
        recipe = _ask(Question("recipe", blueprint, _plain(few), block, tuple(sorted(kept)), sharding, sides), Recipe)
    except UnbuiltError as error:
        shapes = shapes_of(few)
        recipe = rules.by_names(shapes, block, kept, str(error))
        if is_written:
            rules.check_understood(blueprint.config, shapes, str(error))
        candidates = {name: shapes[name] for name in rules.known([*recipe.weights, *recipe.left])}
        rules.check_sharding(blueprint.config, candidates, recipe.block, sharding, is_quantized=False)
    weights = frozenset(name for name, stand_in in stand_ins.items() if stand_in in recipe.weights)
    left = {name: recipe.left[stand_in] for name, stand_in in stand_ins.items() if stand_in in recipe.left}
    is_compressed = recipe.is_compressed and not grouped
    return msgspec.structs.replace(recipe, weights=weights, left=left, is_compressed=is_compressed)


def fused_weights(blueprint: Blueprint, headers: Headers, weights: Collection[str]) -> dict[str, tuple[str, ...]]:
    """For each of `weights` that vLLM fuses with others, all weights of that matrix. `headers` are unquantized."""
    own = {name: header for name, header in headers.items() if name in weights}
    stand_ins = _stand_ins(own)
    few = {name: own[name] for name in stand_ins.values()}
    try:
        found = _ask(Question("fused", blueprint, _plain(few)), dict[str, tuple[str, ...]])
    except UnbuiltError:
        return fused_by_name(weights)
    fused = {}
    for name, stand_in in stand_ins.items():
        if stand_in in found:
            expert = _EXPERT.search(name)
            fused[name] = tuple(_EXPERT.sub(expert[0], other) if expert else other for other in found[stand_in])
    return fused


def list_for(blueprint: Blueprint, shapes: Shapes, weights: Collection[str]) -> list[str]:
    """The modules that a config must list as unconverted, so that vLLM holds exactly `weights` in FP8."""
    headers = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
    kept = shapes.keys() - weights
    few = {name: headers[name] for name in _stand_ins(headers, kept).values()}
    try:
        return _ask(Question("list_for", blueprint, _plain(few), kept=tuple(sorted(kept & few.keys()))), list[str])
    except UnbuiltError as error:
        rules.check_understood(blueprint.config, shapes, str(error))
        return list(rules.list_for(shapes, weights))


def stated_weights(blueprint: Blueprint, headers: Headers) -> frozenset[str]:
    """The weights of an unquantized checkpoint that vLLM holds in FP8 under the blueprint's `quantization_config`."""
    served = split_headers(headers)
    stand_ins = _stand_ins(served)
    few = {name: served[name] for name in stand_ins.values()}
    try:
        weights = _ask(Question("stated_weights", blueprint, _plain(few)), set[str])
    except UnbuiltError:
        weights = rules.stated_weights(blueprint.config, shapes_of(few))
    return frozenset(name for name, stand_in in stand_ins.items() if stand_in in weights)


def check_stated_sharding(blueprint: Blueprint, headers: Headers, block: Block, sharding: Sharding) -> None:
    """Refuses a `sharding` that cuts the blocks of a model whose config states them."""
    served = split_headers(headers)
    few = {name: served[name] for name in _stand_ins(served).values()}
    if sharding != UNSHARDED:  # or else it is not worth the wait: an engine checks its fused layers as it starts
        with contextlib.suppress(UnbuiltError):
            return _ask(Question("stated_sharding", blueprint, _plain(few), block, sharding=sharding), None)
    shapes = {name: tuple(header.shape) for name, header in few.items() if header.dim() == 2}
    with_scales = {name for name in shapes if name + SCALE_SUFFIX in shapes}
    weights = {name: shapes[name] for name in with_scales or rules.stated_weights(blueprint.config, shapes)}
    rules.check_sharding(blueprint.config, weights, block, sharding, is_quantized=True)


def review(blueprint: Blueprint, headers: Headers) -> Review:
    """What vLLM's loader makes of the tensors as they are, in whatever format the config states."""
    few = {name: headers[name] for name in _stand_ins(headers).values()}
    try:
        found: Review = _ask(Question("review", blueprint, _plain(few)), Review)
    except UnbuiltError as error:
        return Review(str(error))
    return msgspec.structs.replace(found, unfilled=found.unfilled + absent_experts(headers))


def absent_experts(names: Collection[str]) -> list[str]:
    """The tensors that are missing where the numbers of a layer's experts have gaps. Stand-ins would hide those."""
    numbers: dict[tuple[str, str], set[int]] = {}
    for name in names:
        if match := _EXPERT.search(name):
            numbers.setdefault((name[: match.start()], name[match.end() :]), set()).add(int(match[0]))
    return [f"{head}{n}{tail}" for (head, tail), own in numbers.items() for n in range(len(own)) if n not in own]


def _kept(headers: Headers, served: Headers, patterns: Sequence[str]) -> set[str]:
    """The served names that the `keep` patterns match. A pattern that matches a stack keeps all its matrices."""
    if isinstance(patterns, str) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"keep must be a list of patterns, such as ['*.down_proj.weight'], not {patterns!r:.80}.")
    stacks, kept = find_stacks(headers) if patterns else {}, set()
    for pattern in patterns:
        matches = re.compile(translate(pattern)).match
        own = set(filter(matches, served))
        for name in filter(matches, stacks):
            own.update(part for expert in range(len(headers[name])) for part in stacks[name].members.names(expert))
        if not own:
            raise InputError(f"The pattern {pattern!r} matches no tensor. One that would: '*.down_proj.weight'.")
        kept |= own
    return kept


def _stand_ins(headers: Headers, kept: Collection[str] = ()) -> dict[str, str]:
    """For each tensor, the one that vLLM is asked about in its place.

    Among a layer's experts that are alike, the first stands in for all but the last. Any other tensor stands for
    itself.
    """
    stand_ins, alike = {}, dict[object, list[tuple[int, str]]]()
    for name, header in headers.items():
        stand_ins[name] = name
        if match := _EXPERT.search(name):
            kind = name[: match.start()], name[match.end() :], header.shape, header.dtype, name in kept
            alike.setdefault(kind, []).append((int(match[0]), name))
    for experts in alike.values():
        experts.sort()
        stand_ins.update((name, experts[0][1]) for _, name in experts[1:-1])
    return stand_ins


def _plain(headers: Headers) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {name: (str(header.dtype).removeprefix("torch."), tuple(header.shape)) for name, header in headers.items()}


# The child

_lasting: dict[tuple[int, bool], Child] | None = None


@contextlib.contextmanager
def keeping_child() -> Iterator[None]:
    """Keeps the child process between questions, so that it imports vLLM only once. It is not thread-safe."""
    global _lasting
    if _lasting is not None:  # a caller keeps it for longer
        yield
        return
    _lasting = children = dict[tuple[int, bool], Child]()
    try:
        yield
    finally:
        _lasting = None
        for child in children.values():
            child.close()


def why_not_asked(config: dict[str, Any]) -> str | None:
    if os.environ.get(ASK) == "0":
        return f"{ASK} is 0"
    if builds.installed_version() is None or not may_run():
        return "no supported vLLM is installed"
    return None if config.get("architectures") else "the config names no architecture"


def _ask(question: Question, kind: Any) -> Any:
    if reason := why_not_asked(question.blueprint.config):
        raise UnbuiltError(reason)
    # vLLM has classes of its own for some models on a GPU. If those cannot be built, the portable ones answer.
    has_gpu = os.environ.get("CKPTSYNC_CPU") != "1" and bool(gpu_models())
    answer = _remembered(question, has_gpu)
    if has_gpu and answer.unbuilt:
        answer = _remembered(question, False)
    if answer.unbuilt:
        raise UnbuiltError(answer.unbuilt)
    if answer.refusal:
        raise InputError(answer.refusal)
    return msgspec.convert(answer.result, kind)


@functools.cache
def _sources() -> list[str]:
    """All that an answer depends on, besides the question."""
    package = Path(__file__).parent.parent
    ours = (package / "checkpoint", package / "engines" / "vllm")
    return [builds.vllm_digest(), metadata.version("transformers"), *map(builds.source_digest, ours)]


def _remembered(question: Question, on_gpu: bool) -> Answer:
    """The answer from the cache, or else from the child. Failures are not kept, nor answers from a model's own code."""
    anywhere = msgspec.structs.replace(question, blueprint=msgspec.structs.replace(question.blueprint, folder=None))
    key = xxhash.xxh3_128_hexdigest(msgspec.json.encode([_sources(), on_gpu, anywhere], enc_hook=str, order="sorted"))
    file = builds.cache_folder() / "answers" / f"{key}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Answer)
    answer = _answer(question, on_gpu)
    if not (answer.unbuilt or question.blueprint.trust_remote_code):
        with contextlib.suppress(OSError):
            builds.replace_file(file, msgspec.json.encode(answer))
    return answer


def _answer(question: Question, on_gpu: bool) -> Answer:
    children, key = {} if _lasting is None else _lasting, (os.getpid(), on_gpu)
    environment = dict(os.environ) | LOCAL | {"CKPTSYNC_CPU": "0", "HF_HUB_OFFLINE": "1", "CKPTSYNC_FROM": ""}
    environment |= {"VLLM_HAS_FLASHINFER_CUBIN": "1"}  # or vLLM asks NVIDIA's server for kernels
    environment |= {"VLLM_RELOAD_MODE": "direct"}  # or vLLM 0.34 traces no loader
    if not on_gpu:
        environment |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.NamedTemporaryFile(prefix="ckptsync-") as log:
        child = children.pop(key, None) or Child(["-m", "ckptsync.engines.vllm.survey"], Path(log.name), environment)
        try:
            failure, answer = child.ask((msgspec.json.encode(question, enc_hook=str),), ANSWER_S)
            if not failure and _lasting is not None:
                children[key] = child
        finally:
            if key not in children:
                child.close()
        if failure:
            last = "".join(log.read().decode(errors="replace").splitlines()[-1:])
            return Answer(unbuilt=f"vLLM gave no answer ({f'{failure} {last}'.strip():.300})")
    return msgspec.json.decode(answer, type=Answer)
