"""Which builds of vLLM ckptsync runs on: the supported releases, and any later one that has passed the self-test."""

import os
import re

from ckptsync.builds import installed_version, read_record, this_build
from ckptsync.errors import UnsupportedError

SUPPORTED = ("0.34", "0.35", "0.36")  # the `vllm` extra starts at the first
# The digest of a build that may run. It takes a pass to workers, whose hosts may lack the record.
CLEARED = "CKPTSYNC_CLEARED_BUILD"


def release_of(version: str | None) -> str | None:
    """The release that a version of vLLM belongs to, such as "0.36", or None for a nightly build.

    A nightly is numbered after the release before it, and may be anywhere on the way to the next. An edited checkout of
    a release's tag is `dev0`, and counts as that release.
    """
    match = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\.dev0)?(\+.*)?", version or "")
    return match[1] if match else None


def installed_release() -> str | None:
    return release_of(installed_version())


def _is_too_old(version: str) -> bool:
    match = re.match(r"(\d+)\.(\d+)\.\d", version)  # not `0.1.dev5`, which is any checkout that lacks its tags
    return match is not None and tuple(map(int, match.groups())) < tuple(map(int, SUPPORTED[0].split(".")))


def _install_advice() -> str:
    return f"pip install 'vllm=={SUPPORTED[-1]}.*'"


def check_not_too_old() -> None:
    if (version := installed_version()) and _is_too_old(version):
        raise UnsupportedError(
            f"ckptsync needs vLLM {SUPPORTED[0]} or later, but this environment has {version}. "
            f"Install a supported release: {_install_advice()}"
        )


def check_release() -> None:
    """Raises unless this vLLM is a supported release or has passed the self-test.

    It passes where there is no vLLM, as on a host that only works out an engine's arguments.
    """
    version = installed_version()
    if version is None or release_of(version) in SUPPORTED:
        return
    check_not_too_old()
    build = this_build()
    if os.environ.get(CLEARED) == build.digest:
        return
    if (record := read_record(build)) is None:
        raise UnsupportedError(
            f"vLLM {version} is not one of the supported releases ({', '.join(SUPPORTED)}), and this build has not "
            f"passed the self-test on {build.device}. Run `ckptsync selftest` once, or {_install_advice()}"
        )
    if record.failure is not None:
        raise failed_selftest(record.failure)


def failed_selftest(failure: str) -> UnsupportedError:
    return UnsupportedError(
        f"vLLM {installed_version()} is not one of the supported releases ({', '.join(SUPPORTED)}), and this build "
        f"failed the self-test. {failure}\nRun `ckptsync selftest` again once that is put right, or {_install_advice()}"
    )


def may_run() -> bool:
    try:
        check_release()
    except UnsupportedError:
        return False
    return True


def clear_workers() -> None:
    """Lets the processes that this one starts run the same build. vLLM gives Ray's workers its environment too."""
    if installed_release() not in SUPPORTED:
        os.environ[CLEARED] = this_build().digest
