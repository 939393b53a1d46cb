"""Every kernel compiles for Hopper and Blackwell with no GPU at hand, and the PTX has what the recipe needs."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.ahead_of_time import ARCHITECTURES, VARIANTS

pytestmark = pytest.mark.more

HOPPER, BLACKWELL = ARCHITECTURES
QUANTIZERS = [name for name in VARIANTS if name.startswith("quantize")]
SINGLE_LOADS = {
    "scatter": {"ld.global.b8"},  # the bytes that it replaces
    "grouped-nvfp4": {"ld.global.b32"},  # the overall scale
    "grouped-nvfp4-round-trip": {"ld.global.b32"},
    "sum-span": {"ld.global.b8"},  # a ragged end
    "sum-chunks": {"ld.global.b8", "ld.global.b64"},  # that, and its row of the table
    "sum-chosen": {"ld.global.b8", "ld.global.b64"},
} | {name: {"ld.global.b32", "ld.global.b64"} for name in VARIANTS if re.search("tiles|cast", name)}  # their tables


@pytest.fixture(scope="module", params=[HOPPER, pytest.param(BLACKWELL, marks=pytest.mark.long)], ids="sm_{}".format)
def compiled(request, tmp_path_factory):
    """In a process of its own, so that it also works where the tests run under TRITON_INTERPRET=1."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, "-m", "tests.support.ahead_of_time", str(request.param)]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return request.param, json.loads(result.stdout)


def instructions(compiled, name, prefix):
    return set(re.findall(rf"^\s*(?:@!?%p\d+ )?({re.escape(prefix)}[\w.:]*)", compiled[1][name]["ptx"], re.MULTILINE))


@pytest.mark.parametrize("name", VARIANTS)
def test_triton_kernel_compiles_to_machine_code(compiled, name):
    architecture, kernels = compiled
    assert f".target sm_{architecture}" in kernels[name]["ptx"]
    assert kernels[name]["cubin_bytes"] > 1000


@pytest.mark.parametrize("name", QUANTIZERS)
def test_triton_quantizer_rounds_each_division_and_product_correctly(compiled, name):
    ptx = compiled[1][name]["ptx"]
    assert {op for op in instructions(compiled, name, "div.") if "f32" in op} == {"div.rn.f32"}
    assert ptx.count("div.rn.f32") == 2
    assert not instructions(compiled, name, "fma.") | instructions(compiled, name, "rcp.")
    assert all(".rn." in op for op in instructions(compiled, name, "mul.") if "f32" in op)  # ptxas may fuse others
    assert ".ftz" not in ptx


@pytest.mark.parametrize("name", [name for name in VARIANTS if name.startswith("grouped")])
def test_triton_grouped_quantizer_approximates_nothing(compiled, name):
    assert {op for op in instructions(compiled, name, "div.") if "f32" in op} <= {"div.rn.f32"}
    assert not instructions(compiled, name, "fma.") | instructions(compiled, name, "rcp.")
    assert ".ftz" not in compiled[1][name]["ptx"]


@pytest.mark.parametrize("name", QUANTIZERS)
def test_triton_quantizer_casts_to_fp8_in_one_rounding_or_not_at_all(compiled, name):
    casts = {op for op in instructions(compiled, name, "cvt.") if "e4m3" in op}
    assert casts == (set() if "tiles" in name else {"cvt.rn.satfinite.e4m3x2.f32"})


@pytest.mark.parametrize("name", [name for name in VARIANTS if not re.search("ragged|strided|changes", name)])
def test_triton_kernel_loads_its_bulk_in_vectors(compiled, name):
    loads = instructions(compiled, name, "ld.global")
    vectors = {load for load in loads if re.search(r"\.v[248]\.b(32|64)$", load)}
    assert vectors
    assert loads - vectors == SINGLE_LOADS.get(name, set())
    if "tiles" in name:  # a table's loads are few, and those of a block would be dozens
        assert len(re.findall(r"ld\.global\.b\d", compiled[1][name]["ptx"])) < 16
