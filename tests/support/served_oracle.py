"""The oracle for a server that is not in dev mode: a middleware lets the witness speak."""

import torch
from starlette.responses import JSONResponse

from ckptsync.checkpoint.convert import quantize_checkpoint
from tests.support.engines import ENGINE, PROMPT, Observation, assert_same, observe, running, served_logprobs

FLAGS = ["--worker-extension-cls", ENGINE["worker_extension_cls"], "--middleware", f"{__name__}.contents_route"]


async def contents_route(request, call_next):
    if request.url.path == "/contents":
        return JSONResponse(await request.app.state.engine_client.collective_rpc("contents"))
    return await call_next(request)


def observe_server(http):
    request = dict(prompt=PROMPT, max_tokens=4, temperature=0, ignore_eos=True, logprobs=5)
    response = http.post("/v1/completions", json=request | dict(return_tokens_as_token_ids=True))
    return Observation(http.get("/contents").raise_for_status().json(), served_logprobs(response))


def assert_equals_a_cold_start(served, model, folder, **args):
    model.to(torch.bfloat16).save_pretrained(folder / "bf16")
    quantize_checkpoint(folder / "bf16", folder / "fp8")
    with running(model=str(folder / "fp8"), **ENGINE | args) as llm:
        assert_same(served, observe(llm))
