"""Compiled kernels on disk, across a change of the source."""

import subprocess
import sys

KERNEL = """
from ckptsync.device.jit import cached_njit
from {home} import Pair

@cached_njit()
def total(pair):
    return pair.one + pair.other

print(total(Pair(1, 2)), sum(total.stats.cache_hits.values()))
"""


def run(folder):
    done = subprocess.run([sys.executable, "-c", "import kernel"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_kernel_is_compiled_once_and_again_after_an_upgrade_has_moved_a_class(tmp_path):
    (tmp_path / "old.py").write_text("import collections\nPair = collections.namedtuple('Pair', 'one other')")
    (tmp_path / "kernel.py").write_text(KERNEL.format(home="old"))
    assert [run(tmp_path), run(tmp_path)] == [["3", "0"], ["3", "1"]]

    (tmp_path / "old.py").rename(tmp_path / "newer.py")
    (tmp_path / "kernel.py").write_text(KERNEL.format(home="newer"))
    assert run(tmp_path) == ["3", "0"]
