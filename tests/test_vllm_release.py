"""On a vLLM that ckptsync does not support, each way in gives the same message, and nothing else is harmed."""

import os
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

import ckptsync
from ckptsync.vllm_release import SUPPORTED, release_of
from tests.conftest import ROOT
from tests.support.engines import Setup

EARLIER = "0.33.0"
ADDRESS = "tcp://127.0.0.1:5557"


def message(version):
    return f"ckptsync works with the releases 0.34 and 0.35 of vLLM, but this environment has {version}. Install one"


@pytest.mark.parametrize("version", ["0.34.0", "0.35.0", "0.35.2", "0.35.0.post1", "0.35.0+cu130", "0.35.1.dev0+g1a2b"])
def test_a_supported_release_is_known_in_each_of_its_builds(version):
    assert release_of(version) in SUPPORTED


@pytest.mark.parametrize("version", ["0.33.0", "0.36.0", "0.350.0", "0.35.0rc1", "0.34.1rc1.dev212+g1a2b", "dev"])
def test_other_releases_and_nightly_builds_are_refused(version, monkeypatch, tmp_path):
    import vllm

    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(ckptsync.SyncError, match=re.escape(message(version))):
        ckptsync.vllm_args(tmp_path)


def test_the_extra_allows_the_supported_releases_and_no_other():
    [extra] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["vllm"]
    allowed = Requirement(extra).specifier.filter(f"0.{minor}" for minor in range(100))
    assert tuple(allowed) == SUPPORTED


@pytest.fixture(scope="module")
def on_earlier_vllm(pytestconfig, tmp_path_factory):
    """Runs Python with that real release in front of this environment's, whose dependencies it borrows."""
    site = pytestconfig.cache.mkdir(f"vllm-{EARLIER}")
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", site, f"vllm=={EARLIER}"]
    subprocess.run([sys.executable, "-m", "uv", *install], check=True)
    # vLLM's own CPU platform cannot run a model from this wheel, but gets as far as an engine's config.
    base = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}", "CKPTSYNC_CPU": "0", "VLLM_TARGET_DEVICE": "cpu"}

    def run(*args, **env):
        env = {name: value for name, value in (base | env).items() if value is not None}
        command, folder = [sys.executable, *map(str, args)], tmp_path_factory.mktemp("cwd")
        return subprocess.run(command, env=env, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    return run


VLLM_SERVE = ["-m", "vllm.entrypoints.cli.main", "serve", "MODEL", "--host", "127.0.0.1"]
RECEIVER = '{"backend": "ckptsync"}'
WAYS_IN = {
    "ckptsync serve": (["-m", "ckptsync", "serve", "MODEL", "--from", ADDRESS], {}),
    "vllm_args": (["-c", "import ckptsync; ckptsync.vllm_args('MODEL')"], {}),
    "attach": (["-c", f"import ckptsync, vllm; ckptsync.attach(object.__new__(vllm.LLM), '{ADDRESS}')"], {}),
    "LLM": (["-c", f"import vllm; vllm.LLM('MODEL', weight_transfer_config={RECEIVER})"], {}),
    "vllm serve": (
        [*VLLM_SERVE, "--weight-transfer-config", RECEIVER],
        {"VLLM_PLUGINS": "ckptsync", "CKPTSYNC_FROM": ADDRESS},
    ),
    "load format": ([*VLLM_SERVE, "--load-format", "ckptsync"], {}),
    "CPU platform": (["-c", "import vllm; vllm.LLM('MODEL')"], {"CKPTSYNC_CPU": "1", "VLLM_TARGET_DEVICE": None}),
}


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS_IN)
def test_each_way_in_names_the_releases_that_work(on_earlier_vllm, zoo, way):
    args, env = WAYS_IN[way]
    model = str(zoo.bf16(Setup("dense"), "A"))
    result = on_earlier_vllm(*(arg.replace("MODEL", model) for arg in args), **env)
    assert result.returncode != 0
    assert " ".join(result.stdout.split()).count(message(EARLIER)) == 1, result.stdout
    output = re.sub(r"Failed to import from vllm\._C\w*: .*", "", result.stdout)  # its own kernels, on some CPUs
    assert "ImportError" not in output
    assert "ModuleNotFoundError" not in output


WITHOUT_CKPTSYNC = """
import sys, vllm
config = vllm.EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_engine_config()
print("plugin ran:", sys.modules["ckptsync.engines.vllm.plugin"]._registered)
print(vllm.__version__, config.model_config.architecture)
"""


@pytest.mark.long
def test_an_engine_that_does_not_ask_for_ckptsync_is_left_alone(on_earlier_vllm, zoo):
    result = on_earlier_vllm("-c", WITHOUT_CKPTSYNC, zoo.bf16(Setup("dense"), "A"))
    assert result.returncode == 0, result.stdout
    assert f"plugin ran: True\n{EARLIER} Qwen3ForCausalLM" in result.stdout
    assert "ckptsync" not in result.stdout
