"""Which exact build of vLLM this is, and the record of how the self-test went on it. Asking imports no vLLM."""

import functools
import importlib.util
import os
import runpy
import sys
import tempfile
from pathlib import Path

import msgspec
import torch
import xxhash

from ckptsync.platforms import gpu_models

RECORD_FORMAT = 1


class Build(msgspec.Struct, frozen=True):
    """All that the self-test's verdict depends on."""

    vllm: str
    vllm_source: str
    ckptsync_source: str
    torch: str
    device: str

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode(self))


class SelftestRecord(msgspec.Struct, frozen=True):
    format: int
    build: Build
    failure: str | None  # None for a pass


def _vllm_folder() -> Path | None:
    """The folder of the vLLM that `import vllm` gives, which need not be the one that pip knows of."""
    spec = importlib.util.find_spec("vllm")
    return Path(spec.origin).parent if spec and spec.origin else None


def installed_version() -> str | None:
    if version := getattr(sys.modules.get("vllm"), "__version__", None):
        return str(version)
    if (folder := _vllm_folder()) is None:
        return None
    try:
        return str(runpy.run_path(str(folder / "_version.py"))["__version__"])
    except OSError:
        return "dev"  # as vLLM calls a checkout that was never built


@functools.cache
def source_digest(package: Path) -> str:
    """A hash of a package: its Python files by content, and its compiled libraries, which take gigabytes, by size."""
    digest = xxhash.xxh3_128()
    files = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    for file in sorted(file for file in files if file.suffix in (".py", ".so") and file.exists()):
        digest.update(f"{file.relative_to(package)} {file.stat().st_size}\n".encode(errors="replace"))
        if file.suffix == ".py":
            digest.update(file.read_bytes())
    return digest.hexdigest()


def vllm_digest() -> str:
    """The hash of vLLM's source. vLLM must be installed."""
    folder = _vllm_folder()
    assert folder
    return source_digest(folder)


def this_build() -> Build:
    """Describes the software and the device of this process. vLLM must be installed."""
    if os.environ.get("CKPTSYNC_CPU") == "1":
        device = "the CPU platform"
    else:
        device = ", ".join(sorted(set(gpu_models()))) or "vLLM's own platform"
    return Build(
        vllm=str(installed_version()),
        vllm_source=vllm_digest(),
        ckptsync_source=source_digest(Path(__file__).parent),
        torch=str(torch.__version__),
        device=device,
    )


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ckptsync")


def record_file(build: Build) -> Path:
    return cache_folder() / "selftest" / f"{build.digest}.json"


def read_record(build: Build) -> SelftestRecord | None:
    """The self-test's record for a build. One that is damaged, or in another format, counts as none."""
    try:
        record = msgspec.json.decode(record_file(build).read_bytes(), type=SelftestRecord)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return record if (record.format, record.build) == (RECORD_FORMAT, build) else None


def write_record(build: Build, failure: str | None) -> None:
    """Saves how the self-test went on a build, in place of any earlier record."""
    file = record_file(build)
    if failure is not None:
        file.unlink(missing_ok=True)  # even a full disk must not leave a pass standing
    replace_file(file, msgspec.json.format(msgspec.json.encode(SelftestRecord(RECORD_FORMAT, build, failure))))


def replace_file(file: Path, content: bytes) -> None:
    """Writes a file atomically, since servers that share a cache may write it at the same time."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, file.name)
        draft.write_bytes(content)
        draft.replace(file)
