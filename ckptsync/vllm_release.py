"""Which releases of vLLM ckptsync works on. Asking imports no vLLM."""

import re
import sys
from importlib import metadata

from ckptsync.errors import UnsupportedError

SUPPORTED = ("0.34", "0.35", "0.36")  # the `vllm` extra says the same


def installed_version() -> str | None:
    """That of the imported vLLM, if there is one: it need not be the one that pip knows of."""
    if version := getattr(sys.modules.get("vllm"), "__version__", None):
        return str(version)
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def release_of(version: str | None) -> str | None:
    """A nightly build has none: it is numbered after the release before it, and may be anywhere on the way to the next.

    An edited checkout of a release's tag is `dev0`.
    """
    match = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\.dev0)?(\+.*)?", version or "")
    return match[1] if match else None


def installed_release() -> str | None:
    return release_of(installed_version())


def check_release() -> None:
    """Passes where there is no vLLM, as on a host that only works out an engine's arguments."""
    if (version := installed_version()) and release_of(version) not in SUPPORTED:
        raise UnsupportedError(
            f"ckptsync works with the releases {' and '.join(SUPPORTED)} of vLLM, but this environment has {version}. "
            f"Install one of them: pip install 'vllm=={SUPPORTED[-1]}.*'"
        )
