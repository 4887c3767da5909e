"""The cache of compiled kernels is optional. These also fail if Numba moves the private name that _jit.py sets."""

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from sb3_ext._jit import kernel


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


def test_a_full_disk_only_loses_the_cache(monkeypatch):
    def save(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "save", save)
    assert kernel(double)(2) == 4
