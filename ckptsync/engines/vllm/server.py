"""The endpoint plugin, which attaches `vllm serve` to the publisher that CKPTSYNC_FROM names.

Where there are several API servers, the first runs the agent, and posts its standing for the others.
"""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ckptsync.engines.settings import check_in_flight_name, commit_setting, followed, serves_startup_weights
from ckptsync.engines.vllm import launch
from ckptsync.engines.vllm.engine import VllmEngine
from ckptsync.engines.vllm.internals import api_servers, is_first_api_server, is_target
from ckptsync.engines.vllm.keys import NAME
from ckptsync.engines.vllm.metrics import Metrics, export_standing
from ckptsync.engines.vllm.notice import Notice, SharedNotice
from ckptsync.errors import InputError
from ckptsync.replica.agent import verify
from ckptsync.replica.identity import Identity
from ckptsync.replica.replica import Replica
from ckptsync.replica.standing import Standing
from ckptsync.transport.messages import parse_label

READINESS_ROUTES = ("/health", "/health_generate", "/ping")
# These compute nothing. A launcher may have to put a server to sleep before its trainer has room to start.
CONTROL_ROUTES = ("/sleep", "/wake_up", "/pause", "/resume", "/tokenize", "/detokenize")
VERIFY_ROUTE, STATUS_ROUTE = "/v1/ckptsync/verify", "/v1/ckptsync/status"  # vLLM's API key guards all of /v1
# A new publisher says what is current only once other replicas have had time to dial. Its trainer may send a request
# before that, which waits this long.
WORD_S = 7.0


class ServerPlugin:
    name = NAME
    required_tasks = None

    def __init__(self) -> None:
        self._engine: VllmEngine | None = None
        self._notice: Notice | SharedNotice = Notice()
        self._attach: Callable[[], Replica] | None = None  # in the first API server
        self._replica: Replica | None = None
        self._asked_to_end = False

    def attach_router(self, app: Any) -> None:
        app.add_middleware(self._middleware)
        app.post(VERIFY_ROUTE)(self._verify)
        app.get(STATUS_ROUTE)(self._status)

    async def _verify(self) -> JSONResponse:
        """Checks that the live weights are those of the newest version that the server knows of. Writes nothing."""
        if self._engine is None:
            return _follows_nothing()
        await self._refusal(WORD_S)
        view = self._notice.read()
        version, problem = view.version, view.problem
        if not view.refusal:  # also when it is behind, since a check has the next sync repair what it finds
            check = await asyncio.to_thread(verify, self._engine)
            version, problem = check.version, check.problem or self._notice.read().problem
        return JSONResponse({"version": version, "problem": problem}, 409 if problem else 200)

    async def _status(self) -> JSONResponse:
        """Reports what the server holds and knows. It never waits for the engine."""
        if self._engine is None:
            return _follows_nothing()
        view = self._notice.read()
        fields = ("version", "newest", "connected", "last_error", "refusal")
        return JSONResponse({field: getattr(view, field) for field in fields})

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if engine_client is None:  # a render server
            return
        address, config = os.environ.get("CKPTSYNC_FROM"), engine_client.vllm_config
        if not address:
            if is_target(config):
                raise InputError("Set CKPTSYNC_FROM to the publisher's address, such as tcp://127.0.0.1:5557.")
            return  # VLLM_PLUGINS names ckptsync only for its CPU platform
        launch.log_as_vllm()
        in_flight = check_in_flight_name(os.environ.get("CKPTSYNC_IN_FLIGHT", "recompute"))
        given = os.environ.get("CKPTSYNC_STORE") or None, parse_label(os.environ.get("CKPTSYNC_PIN") or None)
        endpoint, store, pin = followed(address, None, *given)
        self._engine = engine = VllmEngine(engine_client, in_flight, endpoint.is_store or store is not None)
        has_siblings = api_servers(config) > 1
        self._notice = SharedNotice() if has_siblings else Notice()
        export_standing(self._notice.read)
        if not is_first_api_server(config):
            return
        commit, needs_word = commit_setting(), not serves_startup_weights()
        identity = Identity.of_server(args.host, args.port, args.uds)

        def attach() -> Replica:
            launch.on_orderly_end(self._leave, has_siblings)
            standing = Standing(endpoint.address, self._notice.post, needs_word, valid=engine.serving)
            observe, orderly = Metrics().observe, lambda: self._asked_to_end
            return Replica(engine, endpoint, commit, observe, identity, standing, orderly, store=store, pin=pin)

        self._attach = attach

    def _leave(self) -> None:
        """Closes the replica before vLLM stops the engine, which would fail a commit that is under way."""
        if self._engine and self._replica and not self._engine.has_died:
            self._asked_to_end = True
            self._replica.close()

    async def _refusal(self, wait_s: float) -> str | None:
        """Returns why requests are refused, if they are. A new publisher gets `wait_s` to say its word."""
        if self._engine is None:
            return None
        view, deadline = self._notice.read(), time.monotonic() + wait_s
        while view.refusal and view.connected and not view.told and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
            view = self._notice.read()
        return view.refusal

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
                return
            wait_s = WORD_S if scope.get("method") == "POST" else 0
            refusal = await self._refusal(wait_s) if _needs_weights(scope) else None
            if refusal:
                error = {"message": refusal, "type": "ServiceUnavailableError", "code": 503}
                await JSONResponse({"error": error}, 503, {"Retry-After": "1"})(scope, receive, send)
            else:
                await app(scope, receive, send)

        return guarded


def _follows_nothing() -> JSONResponse:
    return JSONResponse({"version": None, "problem": "This server does not follow a publisher."}, 404)


def _needs_weights(scope: Scope) -> bool:
    if scope["type"] == "websocket":
        return True
    path = scope["path"].rstrip("/")
    if scope["method"] == "POST" and not path.endswith((VERIFY_ROUTE, *CONTROL_ROUTES)):
        return True
    return path.endswith(READINESS_ROUTES)
