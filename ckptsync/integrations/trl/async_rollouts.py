"""The check of each rollout's version in the asynchronous trainer's child process."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from ckptsync.integrations.trl.client import RETRY_S, authorization, versions_of, wrong_server
from ckptsync.integrations.trl.publishing import label

log = logging.getLogger("ckptsync")


def make_checking_loop(make_loop: Callable[..., Any], tag: int, address: str, **settings: Any) -> Any:
    """TRL's rollout loop, or the user's, which takes only tokens from this run's current version or a later one."""
    loop = make_loop(**settings)
    post = loop._post

    async def authorize() -> None:
        loop.session.headers.update(authorization())

    async def checked_post(path: str, payload: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not path.endswith(("/completions", "/generate")):
            return await post(path, payload, *args, **kwargs)
        if path.endswith("/completions"):  # the other route reports them unasked
            payload = payload | {"return_weight_versions": True}
        deadline = None
        while True:
            oldest = loop.model_version
            answer = await post(path, payload, *args, **kwargs)
            newest = loop.model_version + 1  # which the server has before the trainer counts it
            expected = {label(number, tag) for number in range(oldest, newest + 1)}
            if not (others := versions_of(answer["choices"]) - expected):
                return answer
            problem = (
                f"The server at {loop.vllm_server_url} sampled from version {', '.join(sorted(map(repr, others)))}, "
                f"though the trainer had published {label(oldest, tag)!r}."
            )
            if deadline is None:
                deadline = time.monotonic() + loop.config.vllm_server_timeout
                log.warning(f"{problem} Asking again for up to {loop.config.vllm_server_timeout:g} s.")
            elif time.monotonic() >= deadline:
                raise wrong_server(problem, address)
            await asyncio.sleep(RETRY_S)

    # The first is the loop's first use of its session. The trainer has made that check already.
    loop._check_sampling_replay, loop._post = authorize, checked_post
    return loop
