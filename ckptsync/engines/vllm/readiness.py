"""Whether the engines hold valid weights, for an API server that does not run their agent."""

import asyncio
from typing import Any

from ckptsync.engines.vllm import internals


class Readiness:
    """A yes stands until an engine takes it back, so that requests do not queue behind a step or a commit.

    A no is never kept: the trainer may send its first request to this server the moment that a sync is done.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._halt: asyncio.Task[Any] | None = None

    async def serving(self) -> bool:
        if self._stands():
            return True
        if not all(await self._client.call_utility_all_async(internals.IS_SERVING_CALL)):
            return False
        if not self._stands():  # else another request has asked meanwhile
            self._halt = asyncio.create_task(self._client.call_utility_async(internals.AWAIT_HALT_CALL))
        return True

    def _stands(self) -> bool:
        return self._halt is not None and not self._halt.done()
