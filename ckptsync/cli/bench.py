"""`ckptsync bench`."""

import importlib.util
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from ckptsync.bench.agenda import METHODS, OURS, WORKLOADS, Agenda
from ckptsync.cli.terminal import cleaning_up_on_sigterm, parse_object, say
from ckptsync.errors import InputError, how_to_install
from ckptsync.formats.scheme import ScaleFormat


def bench(
    size_mb: Annotated[int, typer.Option(min=1, help="The least size of the model's FP8 weights.")] = 500,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds of each workload.")] = 5,
    methods: Annotated[str, typer.Option(help="What to measure. ckptsync always runs.")] = ",".join(METHODS),
    workloads: Annotated[str, typer.Option(help="Which updates to measure.")] = ",".join(WORKLOADS),
    engine_args: Annotated[str, typer.Option(help="A JSON object of vLLM arguments for every engine.")] = "{}",
    scale: Annotated[ScaleFormat, typer.Option(help="ue8m0 where the kernels requantize to it.")] = "float",
    scratch: Annotated[Path, typer.Option(help="Memory-backed storage for the baselines' files.")] = Path("/dev/shm"),
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and the tables on stderr.")] = False,
    chart: Annotated[Path | None, typer.Option(help="Draw the standard workload into this SVG file.")] = None,
) -> None:
    """Measure syncs on real vLLM engines, against vLLM's own methods and plain copies."""
    agenda = Agenda(
        size_mb=size_mb,
        rounds=rounds,
        methods=_chosen("--methods", f"{OURS},{methods}", METHODS),
        workloads=_chosen("--workloads", workloads, WORKLOADS),
        scale=scale,
        engine_args=parse_object("--engine-args", engine_args),
        scratch=scratch.absolute(),
    )
    if not scratch.is_dir() or not os.access(scratch, os.W_OK):
        raise InputError(f"--scratch must be a folder that can be written to, not {scratch}.")
    if chart and (chart.is_dir() or not chart.parent.is_dir() or not os.access(chart.parent, os.W_OK)):
        raise InputError(f"--chart must be a file in a folder that can be written to, not {chart}.")
    if chart and "standard" not in agenda.workloads:
        raise InputError("--chart draws the standard workload. Add it to --workloads.")
    packages = ["vllm", "matplotlib"] if chart else ["vllm"]
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise InputError(f"The benchmark needs {package}. {how_to_install('bench')}")

    from ckptsync.bench.run import run
    from ckptsync.bench.table import tables

    with cleaning_up_on_sigterm():
        result = run(agenda, say)
    say(f"{result['setting']['run_s']:.0f} s: done, and all methods gave identical logprobs")
    print("\n".join(tables(result)), file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(result, indent=2))
    if chart:
        from ckptsync.bench.chart import draw

        draw(result, chart)


def _chosen(flag: str, text: str, known: Iterable[str]) -> list[str]:
    """Parses a comma-separated list, and puts it in the order of `known`, which is the order of the run."""
    names = {name.strip() for name in text.split(",")}
    if unknown := names.difference(known):
        raise InputError(f"{flag} takes some of {','.join(known)}, not {min(unknown)!r}.")
    return [name for name in known if name in names]
