"""`ckptsync quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.cli.terminal import BLOCK_HELP, KEEP_HELP, cleaning_up_on_sigterm, parse_block, progress_bar, say
from ckptsync.formats.choices import Quantized
from ckptsync.formats.scheme import ScaleFormat


def quantize(
    src: Annotated[Path, typer.Argument(help="Folder with config.json and BF16, FP16 or FP32 safetensors.")],
    dst: Annotated[Path, typer.Argument(help="New folder for the quantized checkpoint.")],
    format: Annotated[Quantized, typer.Option(help="What to quantize to. fp8 is block FP8.")] = "fp8",
    block: Annotated[str | None, typer.Option(help=BLOCK_HELP)] = None,
    scale: Annotated[ScaleFormat, typer.Option(help="ue8m0 makes scales powers of two.")] = "float",
    keep: Annotated[list[str] | None, typer.Option(help=KEEP_HELP)] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let vLLM run the model's own code to build it.")
    ] = False,
) -> None:
    """Write a quantized checkpoint, by default in block FP8, that stock vLLM loads."""
    with cleaning_up_on_sigterm(), progress_bar("Quantizing") as progress:
        scheme = quantize_checkpoint(
            src,
            dst,
            format=format,
            block=parse_block(block),
            scale=scale,
            keep=keep or (),
            trust_remote_code=trust_remote_code,
            say=say,
            progress=progress,
        )
    if format != "fp8":
        return say(f"wrote {dst}: {format.upper()} in groups of {scheme.block[1]}")
    say(f"wrote {dst}: {scheme.block[0]}x{scheme.block[1]} blocks, {scheme.scale} scales")
    if scheme.block != (128, 128):
        say("on a GPU, vLLM takes other blocks than 128x128 only if they are square, with --linear-backend triton")
