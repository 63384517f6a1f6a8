"""The ptx plugin as a file."""

import re
import subprocess

import pytest


@pytest.fixture
def plugin(trestle):
    path = trestle.path.parent / "trestle-plugins" / "libtrestle_ptx.so"
    if not path.exists():
        pytest.skip("the ptx engine was not built")
    return path


def test_it_is_under_a_megabyte(plugin, tmp_path):
    subprocess.run(["strip", "-o", tmp_path / "stripped.so", plugin], check=True)
    assert (tmp_path / "stripped.so").stat().st_size < 1_000_000


def test_it_links_to_neither_cuda_nor_trestle(plugin):
    needed = re.findall(
        r"\(NEEDED\).*\[(.+)\]", subprocess.check_output(["readelf", "-d", plugin], text=True)
    )
    assert "libc.so.6" in needed
    assert not [name for name in needed if name.startswith(("libcu", "libnv", "libtrestle"))]


def test_it_loads_and_either_opens_a_gpu_or_says_why_not(plugin, trestle):
    (engine,) = [engine for engine in trestle.json("engines") if engine["name"] == "ptx"]
    expected = "compute capability" if engine["available"] else "NVIDIA driver|cuInit|need 7.5"
    assert re.search(expected, engine["detail"])
