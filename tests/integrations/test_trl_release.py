"""Which releases of TRL are refused. Each is the installed one's source, edited and given another number."""

import ast
import importlib.metadata
import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

import ckptsync
from ckptsync.integrations.trl import release
from ckptsync.integrations.trl.fingerprint import fingerprint

EVERYTHING = release.CLIENT | release.GENERATION | release.ASYNC
GENERATION, ASYNC = *release.GENERATION, *release.ASYNC
INSTALLED = importlib.metadata.version("trl")


@pytest.fixture
def edit(tmp_path, monkeypatch):
    source = Path(importlib.util.find_spec("trl").origin).parent
    for file in ["__init__.py", *EVERYTHING]:
        (tmp_path / "trl" / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / file, tmp_path / "trl" / file)
    (info := tmp_path / "trl-9.0.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: trl\nVersion: 9.0.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "trl", raising=False)

    def edit(file, old, new):
        text = (tmp_path / "trl" / file).read_text()
        assert old in text
        (tmp_path / "trl" / file).write_text(text.replace(old, new))

    return edit


@pytest.mark.skipif(INSTALLED not in release.TESTED, reason="this TRL is not a tested release")
def test_the_recorded_fingerprints_are_those_of_the_installed_release():
    assert release.fingerprints(EVERYTHING) == release.TESTED[INSTALLED]


def test_an_untested_release_runs_if_only_words_and_other_functions_changed(edit):
    edit(GENERATION, "Synchronize model weights to vLLM.", "Sends the weights.")
    edit(GENERATION, "# Reset cache on vLLM", "\n        # The cache is stale.")
    edit(GENERATION, "must divide world size", "has to divide the world size")
    edit(GENERATION, "def sync_weights(self):", "def sync_weights(self) -> None:")
    edit(GENERATION, "name = name.replace(prefix, ", "name = name.strip().replace(prefix, ")
    release.check(EVERYTHING)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('wake_up(tags=["kv_cache"])', 'collective_rpc("reload_weights")', r"VLLMGeneration\.generate"),
        ('wake_up(tags=["weights"])', 'wake_up(tags=["all"])', r"VLLMGeneration\.sync_weights"),
        ("def _init_vllm(", "def _start(", r"VLLMGeneration\._init_vllm \(missing\)"),
    ],
)
def test_a_change_in_what_is_replaced_is_refused_on_import_by_name(edit, old, new, named):
    edit(GENERATION, old, new)
    cure = r"pip install 'trl==[\d.]+'"
    with pytest.raises(ckptsync.SyncError, match=rf"TRL 9\.0\.0 differs .* relies on: {named}\. .*{cure}"):
        importlib.import_module("ckptsync.integrations.trl").__getattr__("RLOOTrainer")


def test_a_change_in_the_asynchronous_trainer_refuses_no_other(edit, tmp_path):
    (tmp_path / "trl" / ASYNC).unlink()
    release.check(release.CLIENT | release.GENERATION)
    with pytest.raises(ckptsync.SyncError, match=r"AsyncGRPOTrainer\._sync_weight \(missing\)"):
        importlib.import_module("ckptsync.integrations.trl").__getattr__("AsyncGRPOTrainer")


def test_a_fingerprint_is_the_same_on_every_python():
    """Python 3.11, 3.12 and 3.13 all gave this value. Their `ast.dump` of this function differs."""
    source = "async def f(a, /, *b, c=(), **d):\n    return [f'{a!r:>{c}} é' f'{x}' for x in b if not d], lambda: 0"
    assert fingerprint(ast.parse(source), "f") == "4c4b075fbfd8"
