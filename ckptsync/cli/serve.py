"""`ckptsync serve`: works out the settings, and then becomes `vllm serve`."""

import argparse
import json
import os
import re
import sys
from importlib.metadata import entry_points
from typing import Annotated, Any

import typer

from ckptsync.checkpoint.recipe import Sharding
from ckptsync.cli.doctor import SkipChecks, check_first
from ckptsync.cli.selftest import prepare_for_vllm, selftest_if_needed
from ckptsync.cli.terminal import BLOCK_HELP, KEEP_HELP, parse_block, parse_object, say
from ckptsync.doctor.examination import Options
from ckptsync.engines.settings import InFlight, commit_setting, followed, serves_startup_weights
from ckptsync.engines.vllm.keys import NAME
from ckptsync.engines.vllm.model_files import model_folder
from ckptsync.engines.vllm.settings import vllm_args
from ckptsync.errors import InputError
from ckptsync.formats.choices import GROUPED, Served
from ckptsync.store.bucket import Bucket
from ckptsync.transport.messages import parse_label


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A folder or Hub id, unquantized or in a quantized format.")],
    address: Annotated[str, typer.Option("--from", help="The publisher, such as tcp://HOST:PORT, or a store.")],
    store: Annotated[str | None, typer.Option(help="A store to catch up from, beside the publisher.")] = None,
    pin: Annotated[str | None, typer.Option(metavar="VERSION", help="Serve this stored version, and no later.")] = None,
    block: Annotated[str | None, typer.Option(help=BLOCK_HELP)] = None,
    keep: Annotated[list[str] | None, typer.Option(help=KEEP_HELP)] = None,
    format: Annotated[Served, typer.Option(help="What to hold an unquantized model in.")] = "fp8",
    in_flight: Annotated[InFlight, typer.Option(help="What a commit does to running requests.")] = "recompute",
    serve_startup_weights: Annotated[
        bool, typer.Option("--serve-startup-weights", help="Answer without waiting for a publisher to confirm them.")
    ] = False,
    skip_checks: SkipChecks = False,
) -> None:
    """Serve a model, by default in block FP8, and follow a publisher. Any other flag goes to `vllm serve`."""
    if model.startswith("-"):
        raise InputError("Put the model first: ckptsync serve MODEL --from ADDRESS [vllm serve flags].")
    store, pin = store or os.environ.get("CKPTSYNC_STORE") or None, pin or os.environ.get("CKPTSYNC_PIN") or None
    _, kept_in, _ = followed(address, None, store, parse_label(pin))
    if kept_in:
        Bucket(kept_in.address)  # which says now if obstore is missing
    commit_setting()
    serve_startup_weights |= serves_startup_weights()
    prepare_for_vllm()
    known, others = _split_flags(context.args)
    if not skip_checks:
        _check(model, known)
    block_size = parse_block(block)
    selftest_if_needed()
    args = vllm_args(model, block=block_size, keep=keep or (), format=format, **known)

    environment = {"CKPTSYNC_FROM": address, "CKPTSYNC_IN_FLIGHT": in_flight, "VLLM_PLUGINS": _plugins()}
    environment |= {"CKPTSYNC_STORE": store or "", "CKPTSYNC_PIN": pin or ""}
    environment["CKPTSYNC_SERVE_STARTUP_WEIGHTS"] = str(int(serve_startup_weights))
    if added := args.get("hf_overrides", {}).get("quantization_config", {}).get("weight_block_size"):
        say(f"serving {model} as FP8 in {added[0]}x{added[1]} blocks")
    elif format in GROUPED and "quantization_config" in args.get("hf_overrides", {}):
        say(f"serving {model} as {format.upper()}")
    if args["load_format"] == "dummy":
        say(f"requests get 503 until the first sync from {address}")
    elif pin and kept_in:
        say(f"/health and requests get 503 until it has version {pin} from {kept_in.address}")
    elif kept_in and not serve_startup_weights:
        say(f"/health and requests get 503 until {kept_in.address} or its publisher has said what is current")
    elif not serve_startup_weights:
        say(f"/health and requests get 503 until a publisher is found at {address}, so start the trainer now")

    command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", args.pop("model")]
    os.execve(sys.executable, [*command, *_as_flags(args), *others], os.environ | environment)


def _check(model: str, args: dict[str, Any]) -> None:
    weights = args.get("load_format") != "dummy"
    folder = model_folder(model, args.get("revision"), args.get("download_dir"), weights)
    tp, dp = args.get("tensor_parallel_size", 1), args.get("data_parallel_size", 1)
    if min(tp, dp) < 1:
        raise InputError("The tensor-parallel and data-parallel sizes must be 1 or more.")
    options = Options(
        sharding=Sharding(tp, dp, "enable_expert_parallel" in args),
        kv_cache_dtype=args.get("kv_cache_dtype", "auto"),
        weights=weights,
        overrides=args.get("hf_overrides", {}),
    )
    check_first(folder, options, tolerated={"weight-not-quantized"})  # ckptsync's loader quantizes it


def _split_flags(flags: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Splits vLLM's flags into those that bear on the settings, as engine arguments, and all others."""
    parser = argparse.ArgumentParser(prog="ckptsync serve", add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    parser.add_argument("--tensor-parallel-size", "-tp", type=int)
    parser.add_argument("--data-parallel-size", "-dp", type=int)
    parser.add_argument("--enable-expert-parallel", "-ep", action="store_const", const=True)
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--hf-overrides")
    parser.add_argument("--trust-remote-code", action="store_const", const=True)
    for flag in ("--load-format", "--revision", "--download-dir", "--linear-backend", "--kv-cache-dtype"):
        parser.add_argument(flag)
    parser.add_argument("--model-impl")
    parser.add_argument("--language-model-only", action="store_const", const=True)
    # vLLM takes underscores for dashes.
    flags = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), flag) for flag in flags]
    known, others = parser.parse_known_args(flags)
    if any(flag.startswith("--hf-overrides.") for flag in others):
        raise InputError("Give --hf-overrides as one JSON object, so that a quantization_config can be added to it.")
    if known.hf_overrides is not None:
        known.hf_overrides = parse_object("--hf-overrides", known.hf_overrides)
    return {name: value for name, value in vars(known).items() if value is not None}, others


def _as_flags(args: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in args.items():
        flags.append(f"--{name.replace('_', '-')}")
        if value is not True:
            flags.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return flags


def _plugins() -> str:
    """The value for VLLM_PLUGINS: ckptsync's, and every plugin that would have loaded anyway.

    Endpoint plugins load only if that variable names them, and setting it turns off all that it does not name.
    """
    if "VLLM_PLUGINS" in os.environ:
        names = os.environ["VLLM_PLUGINS"].split(",")
    else:
        installed = entry_points()
        groups = {group for group in installed.groups if group.startswith("vllm.")} - {"vllm.endpoint_plugins"}
        names = sorted(name for group in groups for name in installed.select(group=group).names)
    return ",".join(dict.fromkeys(name for name in (*names, NAME) if name))
