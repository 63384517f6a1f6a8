"""The host code of the cuda engine compiles against the oldest CUDA release that the manual names."""

import json
import re
import shlex
import subprocess

import pytest


def test_the_manual_the_build_and_the_pins_name_one_release(source):
    (release,) = re.findall(r"needs CUDA\s(12\.\d+)", (source / "docs/building.md").read_text())
    for file in "contexts/cuda/meson.build", "scripts/setup":
        text = (source / file).read_text()
        assert f"< 12{int(release[3:]):02}0" in text
        assert f"CUDA {release} or later" in text
    pins = re.findall(r"==(\d+\.\d+)", (source / "scripts/requirements/oldest-cuda.txt").read_text())
    assert set(pins) == {release}


@pytest.mark.parametrize(("version", "is_taken"), [(12060, False), (12080, True), (13000, True)])
def test_the_scripts_pass_over_an_older_toolkit(source, user, version, is_taken):
    for folder in "bin", "include":
        (user.folder / folder).mkdir()
    (user.folder / "bin/nvcc").touch(0o755)
    (user.folder / "include/cudnn_graph.h").touch()
    (user.folder / "include/cuda_runtime_api.h").write_text(f"#define CUDART_VERSION  {version}\n")
    script = 'source "$1" && find_cuda && echo "$cuda_root"'
    found = user.run("bash", "-c", script, "bash", source / "scripts/setup", CUDA_HOME=user.folder)
    assert (found.strip() == str(user.folder)) == is_taken


def test_the_host_code_compiles(slow, source, trestle, tmp_path):
    build = trestle.path.parent
    if not (build / "libtrestle_cuda.so").exists():
        pytest.skip("this build has no cuda engine")
    folders = [f"-isystem{folder}" for folder in sorted(source.glob(".cache/oldest-cuda/nvidia/*/include"))]
    assert folders, "run: scripts/setup full"
    entries = json.loads((build / "compile_commands.json").read_text())
    entries = [each for each in entries if re.match(r"(.*/)?libtrestle_(cuda|cudnn|nccl)\.", each["output"])]
    assert len(entries) > 30

    used = set()
    for entry in entries:
        # The toolkit's own folder comes later, and has cuDNN and NCCL.
        command = shlex.split(entry["command"].split(" -MD ")[0])
        first = next(i for i, word in enumerate(command) if word.startswith("-"))
        command[first:first] = folders
        command += ["-fsyntax-only", "-MD", "-MF", tmp_path / "depends", "-c", entry["file"]]
        subprocess.run(command, cwd=build, check=True)
        used |= set(
            re.findall(
                r"\S*/(?:cuda|cublas|nvrtc|driver_types|crt/)\w*\.h", (tmp_path / "depends").read_text()
            )
        )
    assert any(path.endswith("/cublasLt.h") for path in used)
    assert not [path for path in used if "/oldest-cuda/" not in path]
