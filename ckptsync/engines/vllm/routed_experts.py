"""Makes in-flight setting `keep` work with the routing that `--enable-return-routed-experts` stores. For vLLM 0.36.

A worker stores each block's routing under the block's hash, and never overwrites it. vLLM starts afresh only by
dropping every request's state. So the scheduler gives the worker other keys instead: each commit begins a new series,
and a kept request goes on with keys of its own. Routing that is already stored stays under its old keys.
"""

import hashlib
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

NEVER = 1 << 40  # blocks


class _Key(bytes):
    """A hash that has been given its series."""


def _derived(key: bytes, mark: str) -> _Key:
    return _Key(hashlib.shake_128(key + mark.encode()).digest(len(key)))


class _Series:
    """Turns the hashes that the scheduler's connector sends a worker into keys. Series 0 leaves them as they are."""

    def __init__(self, connector: Any, is_kept: Callable[[Any], bool]) -> None:
        self.number = 0
        pack, take = connector._pack_hashes, connector._take_new_hashes

        def take_keys(request: Any, computed_tokens: int) -> Any:
            keys = take(request, computed_tokens)
            if keys is None or not is_kept(request):
                return keys
            return pack([_derived(key, request.request_id) for key in keys])

        connector._pack_hashes, connector._take_new_hashes = lambda hashes: pack(self.keys(hashes)), take_keys

    def keys(self, hashes: Iterable[bytes]) -> list[_Key]:
        return [_Key(h) if isinstance(h, _Key) or not self.number else _derived(h, str(self.number)) for h in hashes]


def forget_routing(connector: Any, is_kept: Callable[[Any], bool]) -> None:
    """Begins a new series, so that no new request finds old routing. All open ones must be kept by now."""
    if not hasattr(connector, "ckptsync_series"):
        connector.ckptsync_series = _Series(connector, is_kept)
    series, held = connector.ckptsync_series, chain.from_iterable(connector._kv_cached.values())
    # The worker hears of these with its next step.
    connector._retained_hashes = series.keys(connector._retained_hashes)
    connector._released_hashes = series.keys([*connector._released_hashes, *held])
    connector._kv_cached.clear()
    connector._rowless.clear()
    # Otherwise the connector would take a kept request for the source of its blocks' routing in the new series.
    connector._computed_from = dict.fromkeys(connector._computed_from, NEVER * connector._block_size)
    series.number += 1
