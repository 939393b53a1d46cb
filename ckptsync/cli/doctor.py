"""`ckptsync doctor`, and the checks that other commands run first."""

import json
import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ckptsync.checkpoint.findings import Finding, has_errors
from ckptsync.checkpoint.inquiry import keeping_child
from ckptsync.checkpoint.recipe import Sharding
from ckptsync.cli.terminal import cleaning_up_on_sigterm, progress_bar, say
from ckptsync.doctor.checkpoint import Subject, find
from ckptsync.doctor.examination import Diagnosis, Options, examine
from ckptsync.doctor.fix import NoCure, check_destination, fix
from ckptsync.errors import InputError, printable

HEALTHY, FAULTY, UNREADABLE = 0, 1, 2
SkipChecks = Annotated[bool, typer.Option("--skip-checks", help="Do not run the checks of `ckptsync doctor` first.")]

_CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla")
_SELF_SCALING_CACHES = ("nvfp4", "mxfp4", "turboquant", "octave", "ultraquant", "int4_per", "int8_per", "fp8_per")


def doctor(
    path: Annotated[str, typer.Argument(help="A checkpoint folder, a config, a GGUF file or a Hub id.")],
    tp: Annotated[int, typer.Option(min=1, max=4096, help="The tensor-parallel size that you will serve with.")] = 1,
    expert_parallel: Annotated[bool, typer.Option("--enable-expert-parallel", help="As for vLLM.")] = False,
    kv_cache_dtype: Annotated[str, typer.Option(help="As for vLLM.")] = "auto",
    deep: Annotated[bool, typer.Option("--deep", help="Read every value, not only headers and scales.")] = False,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="As for vLLM.")] = False,
    dst: Annotated[Path | None, typer.Option("--fix", metavar="DST", help="Write a repaired copy there.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and all else on stderr.")] = False,
) -> None:
    """Find what keeps a checkpoint from loading or serving. Exits with 1 on errors, 2 if unreadable."""
    options = Options(
        sharding=Sharding(tp, 1, expert_parallel),
        kv_cache_dtype=kv_cache_dtype,
        deep=deep,
        compare=True,
        trust_remote_code=trust_remote_code,
    )
    try:
        if kv_cache_dtype not in _CACHE_DTYPES and not kv_cache_dtype.startswith(_SELF_SCALING_CACHES):
            raise InputError(f"--kv-cache-dtype takes a value of vLLM's, such as auto or fp8, not {kv_cache_dtype!r}.")
        subject = find(path)
        if dst:
            check_destination(subject, dst)
        with keeping_child():
            with progress_bar("Reading") as progress:
                diagnosis = examine(subject, replace(options, progress=progress))
            print(printable(_report(path, diagnosis, deep)), file=sys.stderr if as_json else sys.stdout, flush=True)
            if dst:
                diagnosis = _fix(subject, diagnosis, dst, options, as_json)
    except InputError as error:
        say(f"error: {error}")
        raise typer.Exit(UNREADABLE) from None
    if as_json:
        print(json.dumps(diagnosis.as_json(), indent=2))
    raise typer.Exit(FAULTY if has_errors(diagnosis.findings) else HEALTHY)


def _fix(subject: Subject, diagnosis: Diagnosis, dst: Path, options: Options, as_json: bool) -> Diagnosis:
    """Runs `--fix` and reports on it. Returns the diagnosis of the copy, or of the input if none was written."""
    try:
        with cleaning_up_on_sigterm(), progress_bar("Repairing") as progress:
            repaired = fix(subject, diagnosis, dst, replace(options, progress=progress))
    except NoCure as error:
        say(f"error: {error}")
        if has_errors(diagnosis.findings):
            return diagnosis
        raise typer.Exit(FAULTY) from None
    if repaired:
        lines = [f"repair: {cost}" for cost in repaired.costs]
        lines += ["", _report(f"Wrote {dst}", repaired.diagnosis, options.deep)]
    else:
        lines = [f"There is nothing to repair, so {dst} was not written."]
    print(printable("\n".join(["", *lines])), file=sys.stderr if as_json else sys.stdout)
    return repaired.diagnosis if repaired else diagnosis


def _report(title: str, diagnosis: Diagnosis, deep: bool) -> str:
    quant, summary, reason = diagnosis.quant, diagnosis.quant.as_json(), diagnosis.why_not_syncable
    precisions = "; ".join(map(str, quant.precisions))
    facts = {
        "weights": f"{precisions} ({quant.method})" if precisions else summary["weights"],
        "activations": summary["activations"],
        "kv cache": quant.kv_cache or "none",
        "read": diagnosis.read,
        "sync": f"ckptsync cannot sync it. {reason}" if reason else "ckptsync can sync this scheme.",
    }
    head = "\n".join([title, *(f"  {key:<12} {value}" for key, value in facts.items())])
    unchecked = (f"not checked: {sentence}" for sentence in diagnosis.unchecked)
    return "\n\n".join([head, *map(_described, diagnosis.findings), *unchecked, _verdict(diagnosis, deep)])


def _verdict(diagnosis: Diagnosis, deep: bool) -> str:
    errors = sum(each.severity == "error" for each in diagnosis.findings)
    counts = f"{errors} error(s), {len(diagnosis.findings) - errors} warning(s)"
    if diagnosis.unchecked:
        return f"{counts} in what could be checked."
    if diagnosis.findings:
        return counts
    return "No faults found." if deep else "No faults found. The weights' own values were not read; --deep reads them."


def _described(finding: Finding) -> str:
    where = f"\n  where: {finding.where}" if len(finding.names) > 1 or finding.where not in finding.message else ""
    return f"{finding.severity} [{finding.code}]: {finding.message}{where}\n  cure: {finding.cure}"


def check_first(path: Path, options: Options, tolerated: Collection[str]) -> None:
    """Runs the checks for another command. It prints findings that are not `tolerated`, and raises on an error."""
    findings = [each for each in examine(find(str(path.absolute())), options).findings if each.code not in tolerated]
    for finding in findings:
        say(_described(finding))
    if has_errors(findings):
        raise InputError(
            f"{path} has the errors above. `ckptsync doctor --fix DST` repairs some, and --skip-checks goes on "
            "if the files can be read."
        )
