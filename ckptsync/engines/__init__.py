"""The targets that a replica can keep up to date."""

import os
import weakref
from typing import Any, Literal, cast, get_args

from torch import nn

from ckptsync.engines.module import ModuleEngine
from ckptsync.errors import InputError
from ckptsync.quant.scheme import ScaleFormat, as_block
from ckptsync.receive.agent import Engine
from ckptsync.receive.receiver import CommitSetting
from ckptsync.receive.replica import Replica, is_attached
from ckptsync.transport import Endpoint

InFlight = Literal["recompute", "keep", "wait", "abort"]

_replicas: weakref.WeakKeyDictionary[Any, weakref.ref[Replica]] = weakref.WeakKeyDictionary()


def check_in_flight_name(name: str) -> str:
    if name not in get_args(InFlight):
        raise InputError(f"The in-flight setting must be one of {', '.join(get_args(InFlight))}, not {name!r}.")
    return name


def commit_setting(name: str | None = None) -> CommitSetting:
    name = os.environ.get("CKPTSYNC_COMMIT") or "auto" if name is None else name
    if name not in get_args(CommitSetting):
        raise InputError(f"The commit setting (or CKPTSYNC_COMMIT) must be auto or reload, not {name!r}.")
    return cast(CommitSetting, name)


def attach(
    target: Any,
    address: str,
    *,
    token: str | None = None,
    in_flight: InFlight = "recompute",
    commit: CommitSetting | None = None,
    block: tuple[int, int] | None = None,
    scale: ScaleFormat | None = None,
) -> Replica:
    """Makes `target` follow the publisher at `address`. Returns at once, and works in the background.

    `target` is a `vllm.LLM`, an `AsyncLLM`, or an `nn.Module` whose FP8 weights each have a `weight_scale_inv`.
    `in_flight` says what a commit does to vLLM's running requests. `block` (128x128) and `scale` ("float") are
    a plain module's format; a vLLM engine knows its own. `token` defaults to CKPTSYNC_TOKEN.
    `commit` defaults to CKPTSYNC_COMMIT, or else "auto", which writes only what differs where it can; "reload" never.
    """
    endpoint = Endpoint.parse(address, token)
    check_in_flight_name(in_flight)
    commit = commit_setting(commit)
    is_vllm = any(kind.__module__.startswith("vllm.") for kind in type(target).__mro__)
    if not (is_vllm or isinstance(target, nn.Module)):
        raise InputError(f"A target must be a vllm.LLM, an AsyncLLM or an nn.Module, not {type(target).__name__}.")
    if target in _replicas and is_attached(_replicas[target]()):
        raise InputError("This target is attached already. Close that replica first.")

    engine: Engine
    if is_vllm:
        if block or scale:
            raise InputError("block and scale are for plain modules. A vLLM engine has its own format.")
        from ckptsync.engines.vllm.engine import VllmEngine

        engine = VllmEngine(target, in_flight)
    else:
        engine = ModuleEngine(target, as_block((128, 128) if block is None else block), scale or "float")
    replica = Replica(engine, endpoint, commit)
    _replicas[target] = weakref.ref(replica)
    return replica
