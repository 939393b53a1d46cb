"""What a check reports."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ckptsync.errors import listed

Severity = Literal["error", "warning"]

MAX_NAMES = 12
EXPORT_AGAIN = "Quantize the original model again."


@dataclass(frozen=True)
class Finding:
    """One fault, and every tensor, file or key that has it."""

    severity: Severity
    code: str
    names: tuple[str, ...]
    message: str
    cure: str

    @property
    def where(self) -> str:
        return listed(self.names, MAX_NAMES)

    def as_json(self) -> dict[str, str]:
        return {key: getattr(self, key) for key in ("severity", "code", "where", "message", "cure")}


def finding(severity: Severity, code: str, name: str | Iterable[str], message: str, cure: str) -> Finding:
    return Finding(severity, code, (name,) if isinstance(name, str) else tuple(name), message, cure)


error, warning = partial(finding, "error"), partial(finding, "warning")


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Merges findings of one kind, and puts errors first. Each has the message of its first case, and all names."""
    kinds: dict[tuple[str, str, str], list[Finding]] = {}
    for each in findings:
        kinds.setdefault((each.severity, each.code, each.cure), []).append(each)
    result = []
    for _, cases in sorted(kinds.items()):
        cases.sort(key=lambda case: _in_layer_order(case.names[0]))
        first, names = cases[0], dict.fromkeys(name for case in cases for name in case.names)
        more = f" {len(cases) - 1:,} more like it." if len(cases) > 1 else ""
        result.append(Finding(first.severity, first.code, tuple(names), first.message + more, first.cure))
    return result


def _in_layer_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(each.severity == "error" for each in findings)
