"""The settings of a replica, from arguments or the environment."""

import contextlib
import os
from typing import Literal, cast, get_args

from ckptsync.errors import InputError
from ckptsync.replica.commit import CommitSetting
from ckptsync.transport import Endpoint
from ckptsync.transport.messages import Label, check_label

InFlight = Literal["recompute", "keep", "wait", "abort"]

ENGINE_TIMEOUT_S = 300.0  # as long as vLLM gives a forward pass


def check_in_flight_name(name: str) -> str:
    if not isinstance(name, str) or name not in get_args(InFlight):
        raise InputError(f"The in-flight setting must be one of {', '.join(get_args(InFlight))}, not {name!r}.")
    return name


def commit_setting(name: str | None = None) -> CommitSetting:
    """The given setting, or else the environment's."""
    if name is None:
        name = os.environ.get("CKPTSYNC_COMMIT") or "auto"
    if not isinstance(name, str) or name not in get_args(CommitSetting):
        raise InputError(f"The commit setting (or CKPTSYNC_COMMIT) must be auto or reload, not {name!r}.")
    return cast(CommitSetting, name)


def engine_timeout_s() -> float:
    text = os.environ.get("CKPTSYNC_ENGINE_TIMEOUT") or ENGINE_TIMEOUT_S
    with contextlib.suppress(ValueError):
        if (seconds := float(text)) > 0:
            return seconds
    raise InputError(f"CKPTSYNC_ENGINE_TIMEOUT must be a positive number of seconds, not {text!r}.")


def serves_startup_weights() -> bool:
    text = os.environ.get("CKPTSYNC_SERVE_STARTUP_WEIGHTS") or "0"
    if text not in ("0", "1"):
        raise InputError(f"CKPTSYNC_SERVE_STARTUP_WEIGHTS must be 0 or 1, not {text!r}.")
    return text == "1"


def followed(
    address: str, token: str | None, store: str | None, pin: object
) -> tuple[Endpoint, Endpoint | None, Label | None]:
    """What a replica follows, its store, and its pin. One that is pinned needs no publisher, and dials none."""
    endpoint = Endpoint.parse(address, token)
    kept_in = endpoint.store_beside(store)
    if (label := check_label(pin, "pin")) is None:
        return endpoint, kept_in, None
    if kept_in is None:
        raise InputError("A pin needs a store, since a publisher has only its newest version. Give one.")
    return kept_in, kept_in, label
