"""A middleware for `vllm serve` whose /process tells which API server a connection has reached."""

import os

from starlette.responses import PlainTextResponse


async def process_route(request, call_next):
    return PlainTextResponse(str(os.getpid())) if request.url.path == "/process" else await call_next(request)
