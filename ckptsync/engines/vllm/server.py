"""The endpoint plugin, which attaches `vllm serve` to the publisher that CKPTSYNC_FROM names.

Where there are several API servers, the first runs the agent, and the others ask the engines whether they serve.
"""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.v1.engine.exceptions import EngineDeadError

from ckptsync.engines import check_in_flight_name, commit_setting
from ckptsync.engines.vllm.engine import VllmEngine
from ckptsync.engines.vllm.internals import NOT_SERVING, is_first_api_server, is_target
from ckptsync.engines.vllm.metrics import Metrics
from ckptsync.engines.vllm.readiness import Readiness
from ckptsync.engines.vllm.settings import NAME
from ckptsync.errors import InputError
from ckptsync.receive.agent import verify
from ckptsync.receive.identity import Identity
from ckptsync.receive.replica import Replica
from ckptsync.transport import Endpoint

READINESS_ROUTES = ("/health", "/health_generate", "/ping")


class ServerPlugin:
    name = NAME
    required_tasks = None

    def __init__(self) -> None:
        self._engine: VllmEngine | None = None
        self._attach: Callable[[], Replica] | None = None  # in the first API server
        self._replica: Replica | None = None
        self._readiness: Readiness | None = None  # in the others

    def attach_router(self, app: Any) -> None:
        app.add_middleware(self._middleware)
        app.post("/v1/ckptsync/verify")(self._verify)  # vLLM's API key guards all of /v1

    async def _verify(self) -> JSONResponse:
        """Checks the live weights against the version last committed, and writes nothing."""
        if self._engine is None:
            return JSONResponse({"version": None, "problem": "This server does not follow a publisher."}, 404)
        check = await asyncio.to_thread(verify, self._engine)
        return JSONResponse({"version": check.version, "problem": check.problem}, 409 if check.problem else 200)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if engine_client is None:  # a render server
            return
        address, config = os.environ.get("CKPTSYNC_FROM"), engine_client.vllm_config
        if not address:
            if is_target(config):
                raise InputError("Set CKPTSYNC_FROM to the publisher's address, such as tcp://127.0.0.1:5557.")
            return  # VLLM_PLUGINS names ckptsync only for its CPU platform
        in_flight = check_in_flight_name(os.environ.get("CKPTSYNC_IN_FLIGHT", "recompute"))
        self._engine = engine = VllmEngine(engine_client, in_flight)
        if is_first_api_server(config):
            endpoint, commit = Endpoint.parse(address), commit_setting()
            identity = Identity.of_server(args.host, args.port, args.uds)
            self._attach = lambda: Replica(engine, endpoint, commit, Metrics().observe, identity)
        else:
            self._readiness = Readiness(engine_client.engine_core)

    async def _lacks_weights(self) -> bool:
        if self._readiness is None:
            return self._engine is not None and not self._engine.serving
        try:
            return not await self._readiness.serving()
        except EngineDeadError:  # which vLLM's own routes report
            return False

    def _middleware(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            async def follow_lifespan(message: Message) -> None:
                # Dial only now, so that a trainer that has seen this replica can send it requests.
                if self._attach and message["type"] == "lifespan.startup.complete":
                    self._replica = self._attach()
                elif self._replica and message["type"].startswith("lifespan.shutdown"):
                    self._replica.close()
                await send(message)

            if scope["type"] == "lifespan":
                await app(scope, receive, follow_lifespan)
            elif _needs_weights(scope) and await self._lacks_weights():
                error = {"message": NOT_SERVING, "type": "ServiceUnavailableError", "code": 503}
                await JSONResponse({"error": error}, 503, {"Retry-After": "1"})(scope, receive, send)
            else:
                await app(scope, receive, send)

        return guarded


def _needs_weights(scope: Scope) -> bool:
    return scope["type"] == "http" and (scope["method"] == "POST" or scope["path"].endswith(READINESS_ROUTES))
