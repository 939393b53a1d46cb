"""Making a target follow a publisher."""

import operator
import weakref
from numbers import Integral
from typing import TYPE_CHECKING, Any, cast

from torch import nn

from ckptsync.engines.module import ModuleEngine
from ckptsync.engines.settings import InFlight, check_in_flight_name, commit_setting, followed
from ckptsync.errors import InputError, SyncError, describe
from ckptsync.formats.scheme import ScaleFormat, as_block
from ckptsync.replica.commit import CommitSetting
from ckptsync.replica.replica import Replica
from ckptsync.replica.standing import Standing
from ckptsync.transport.followers import attached
from ckptsync.transport.messages import Label

if TYPE_CHECKING:
    from ckptsync.engines.vllm.engine import VllmEngine


MAX_BLOCK = 1 << 31

# By the target's id, since a subclass may have an equality of its own, or no hash.
_replicas: dict[int, tuple[weakref.ref[Any], weakref.ref[Replica]]] = {}


def _plain(value: Any) -> Any:
    """A subclass of str, such as an enum's member, can neither be trusted to compare nor cross to another process."""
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
    address: str,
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

    Once the target knows of a published version, it raises a `SyncError` in place of an answer until its first sync.
    """
    try:
        endpoint, kept_in, pin = followed(_plain(address), _plain(token), _plain(store), pin)
        setting = commit_setting(_plain(commit))
        uses_store = endpoint.is_store or kept_in is not None
        engine = _engine_for(target, check_in_flight_name(_plain(in_flight)), block, _plain(scale), uses_store)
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


def _engine_for(target: Any, in_flight: str, block: Any, scale: Any, uses_store: bool) -> "ModuleEngine | VllmEngine":
    is_vllm = any(kind.__module__.startswith("vllm.") for kind in type(target).__mro__)
    if not (is_vllm or isinstance(target, nn.Module)):
        raise InputError(f"A target must be a vllm.LLM, an AsyncLLM or an nn.Module, not {type(target).__name__}.")
    if id(target) in _replicas and _replicas[id(target)][1]() in attached:
        raise InputError("This target is attached already. Close that replica first.")
    if is_vllm:
        if block is not None or scale is not None:
            raise InputError("block and scale are for plain modules. A vLLM engine has its own format.")
        from ckptsync.engines.vllm.engine import VllmEngine

        return VllmEngine(target, in_flight, uses_store)
    if not (scale is None or isinstance(scale, str)):
        raise InputError(f"scale must be 'float' or 'ue8m0', not {scale!r}.")
    scale = cast(ScaleFormat, "float" if scale is None else scale)
    return ModuleEngine(target, (128, 128) if block is None else _plain_block(block), scale)
