"""Making a target follow a publisher."""

import operator
import weakref
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, cast

from torch import nn

from ckptsync.engines.module import ModuleEngine
from ckptsync.engines.settings import InFlight, check_in_flight_name, commit_setting, followed
from ckptsync.engines.vllm.keys import COLOCATED
from ckptsync.errors import InputError, SyncError, UnsupportedError, describe
from ckptsync.formats.scheme import ScaleFormat, as_block
from ckptsync.replica.colocated import ColocatedReplica
from ckptsync.replica.commit import CommitSetting
from ckptsync.replica.replica import Replica
from ckptsync.replica.standing import Standing
from ckptsync.transport.followers import Host, attached
from ckptsync.transport.messages import Label

if TYPE_CHECKING:
    from ckptsync.engines.vllm.engine import VllmEngine
    from ckptsync.publish.publisher import Publisher


MAX_BLOCK = 1 << 31

# By the target's id, since a subclass may have an equality of its own, or no hash.
_replicas: dict[int, tuple[weakref.ref[Any], weakref.ref[Replica]]] = {}


def _plain(value: Any) -> Any:
    """A subclass of str as a plain one. An enum's member, say, may compare oddly or not cross to another process."""
    return str.__str__(value) if isinstance(value, str) else value


def _plain_block(block: Any) -> tuple[int, int]:
    sizes = list(block) if isinstance(block, tuple | list) else []
    if len(sizes) != 2 or not all(isinstance(size, Integral) and not isinstance(size, bool) for size in sizes):
        raise InputError(f"block must be two positive integers, such as (128, 128), not {block!r}.")
    rows, cols = as_block([int.__index__(operator.index(size)) for size in sizes])
    if max(rows, cols) > MAX_BLOCK:
        raise InputError(f"block must be at most {MAX_BLOCK:,} each way. The usual size is (128, 128).")
    return rows, cols


def attach(
    target: Any,
    address: "str | Publisher",
    *,
    token: str | None = None,
    in_flight: InFlight = "recompute",
    commit: CommitSetting | None = None,
    block: tuple[int, int] | None = None,
    scale: ScaleFormat | None = None,
    store: str | None = None,
    pin: Label | None = None,
) -> Replica:
    """Makes `target` follow the publisher at `address`. Returns at once, and works in the background.

    `target` is a `vllm.LLM`, an `AsyncLLM`, or an `nn.Module` whose FP8 weights each have a `weight_scale_inv`.
    `in_flight` says what a commit does to vLLM's running requests. `block` (128x128) and `scale` ("float") are
    a plain module's format; a vLLM engine knows its own. `token` defaults to CKPTSYNC_TOKEN.
    `commit` defaults to CKPTSYNC_COMMIT, or else "auto", which writes only what differs where it can; "reload" never.

    `address` may be a store. With any other, `store` names one to catch up from. `pin` is the label of a stored
    version, which the target then takes and keeps.

    `address` may also be a `Publisher` of this process. For a colocated engine, one with vLLM's `external_launcher`
    executor, it must be. Every rank then calls this, which returns once all are connected, and the engine changes only
    inside `publish`.

    Once the target knows of a published version, it raises a `SyncError` in place of an answer until its first sync.
    """
    try:
        host = _host_of(address)
        if host:
            if token is not None:
                raise InputError("A Publisher of this process has its token already. Leave out token=.")
            address, token = host.endpoint.address, None if host.endpoint.is_ray else host.endpoint.token
        endpoint, kept_in, pin = followed(_plain(address), _plain(token), _plain(store), pin)
        setting, mode = commit_setting(_plain(commit)), check_in_flight_name(_plain(in_flight))
        _check_target(target, block, scale)
        if _is_colocated(target):
            replica: Replica = _colocate(target, host, mode, setting, has_store=store is not None)
        else:
            engine = _engine_for(target, mode, block, _plain(scale), uses_store=kept_in is not None)
            try:
                standing, is_module = Standing(endpoint.address, engine.heed), isinstance(engine, ModuleEngine)
                replica = Replica(
                    engine, endpoint, setting, standing=standing, answers_at_once=is_module, store=kept_in, pin=pin
                )
            except Exception:
                engine.release()
                raise
    except SyncError:
        raise
    except Exception as error:  # the target's or an argument's own methods may raise anything
        raise InputError(
            f"Cannot attach this {type(target).__name__}, and it is left as it was. {describe(error)}"
        ) from error
    key = id(target)
    _replicas[key] = weakref.ref(target, lambda _: _replicas.pop(key, None)), weakref.ref(replica)
    return replica


def _host_of(address: Any) -> Host | None:
    """A `Publisher`'s side of attaching. None for an address."""
    host = getattr(address, "colocation", None)
    return host if isinstance(host, Host) else None


def _is_vllm(target: Any) -> bool:
    return any(kind.__module__.startswith("vllm.") for kind in type(target).__mro__)


def _is_colocated(target: Any) -> bool:
    if not (_is_vllm(target) and hasattr(target, "llm_engine")):
        return False
    return bool(target.llm_engine.vllm_config.parallel_config.distributed_executor_backend == COLOCATED)


def _check_target(target: Any, block: Any, scale: Any) -> None:
    if not (_is_vllm(target) or isinstance(target, nn.Module)):
        raise InputError(f"A target must be a vllm.LLM, an AsyncLLM or an nn.Module, not {type(target).__name__}.")
    if id(target) in _replicas and _replicas[id(target)][1]() in attached:
        raise InputError("This target is attached already. Close that replica first.")
    if _is_vllm(target) and (block is not None or scale is not None):
        raise InputError("block and scale are for plain modules. A vLLM engine has its own format.")


def _colocate(target: Any, host: Host | None, in_flight: str, commit: CommitSetting, has_store: bool) -> Replica:
    if host is None or has_store:
        raise UnsupportedError(
            "A colocated engine (the external_launcher executor) follows only a Publisher in its own process. On every "
            "rank, open publisher = ckptsync.Publisher(), and call ckptsync.attach(llm, publisher), without a store."
        )
    from ckptsync.engines.vllm.colocated import ColocatedVllm

    engine = ColocatedVllm(target, in_flight)
    try:
        return host.admit(engine.ranks, engine.sleeps, partial(ColocatedReplica, engine, host.endpoint, commit))
    except BaseException:
        engine.release()
        raise


def _engine_for(target: Any, in_flight: str, block: Any, scale: Any, uses_store: bool) -> "ModuleEngine | VllmEngine":
    if _is_vllm(target):
        from ckptsync.engines.vllm.engine import VllmEngine

        return VllmEngine(target, in_flight, uses_store)
    if not (scale is None or isinstance(scale, str)):
        raise InputError(f"scale must be 'float' or 'ue8m0', not {scale!r}.")
    scale = cast(ScaleFormat, "float" if scale is None else scale)
    return ModuleEngine(target, (128, 128) if block is None else _plain_block(block), scale)
