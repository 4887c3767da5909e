"""The cache of compiled kernels is optional. These also fail if Numba moves the private name that jit.py sets."""

import sys
import types

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from sb3_ext.utils import jit
from sb3_ext.utils.jit import kernel


def double(value):
    return 2 * value


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_cut_file_is_compiled_again_and_repaired(tmp_path, suffix, share):
    kernel(double)(1)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    for hits in (0, 1):
        compiled = kernel(double)
        assert compiled(2) == 4 and len(compiled.stats.cache_hits) == hits


@pytest.mark.parametrize(
    "line",
    ["from sb3_ext.far import FACTOR", "from sb3_ext import (\n    near,\n    far,\n)", "import sb3_ext.far"],
)
def test_a_change_in_a_file_that_is_imported_at_any_remove_compiles_anew(tmp_path, monkeypatch, line):
    (package := tmp_path / "sb3_ext").mkdir()
    monkeypatch.setattr(jit, "_ROOT", tmp_path)
    (package / "near.py").write_text(line)
    (own := package / "own.py").write_text("if False:\n    from sb3_ext import near\ndef times(x): return FACTOR * x")
    monkeypatch.setitem(sys.modules, "own", types.ModuleType("own"))
    for factor, hits in ((2, 0), (2, 1), (3, 0)):
        (package / "far.py").write_text(f"FACTOR = {factor}")
        jit._read_source.cache_clear(), jit._checksums.cache_clear()  # As in a new process.
        exec(compile(own.read_text(), own, "exec"), names := {"FACTOR": factor, "__name__": "own"})
        compiled = kernel(names["times"])
        assert compiled(1) == factor and len(compiled.stats.cache_hits) == hits


def test_the_loss_kernels_depend_on_the_losses_constants():
    package = jit._ROOT / "sb3_ext"
    assert jit._read_source(package / "losses.py").checksum in jit._checksums(
        package / "fused" / "operators" / "kernels.py"
    )


def test_a_full_disk_only_loses_the_cache(monkeypatch):
    def save(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "save", save)
    assert kernel(double)(2) == 4
