"""The builds of docs/other-systems.md: Arm under emulation, and the core for Windows."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

SOURCE = Path(__file__).resolve().parents[2]
SYSROOT = SOURCE / ".cache/aarch64"
ARM_BUILD = SOURCE / "build-aarch64"

pytestmark = [
    pytest.mark.skipif(os.environ.get("TRESTLE_FULL") != "1", reason="slow; runs with scripts/test --full"),
    pytest.mark.skipif(
        platform.machine() != "x86_64" or platform.freedesktop_os_release()["ID"] != "debian",
        reason="cross-compiling is set up only on Debian for x86-64",
    ),
]

# The name is not ASCII, as `char` is unsigned on Arm and a layer's name seeds its weights.
MODEL = """
[Model]
loss = cross
batch_size = 16
epochs = 3
seed = 5
[Optimizer]
type = adam
learning_rate = 0.01
epsilon = 0.001
[train_set]
type = npy
path = x.npy
labels = y.npy
[entrée]
type = conv2d
input_shape = 3:12:12
filters = 16
kernel_size = 3,3
activation = relu
[norm]
type = batch_normalization
[pool]
type = pooling2d
pooling = max
pool_size = 2,2
stride = 2,2
flatten = true
[drop]
type = dropout
dropout_rate = 0.2
[classes]
type = fully_connected
unit = 4
activation = softmax
"""


def shell(command):
    result = subprocess.run(command, shell=True, cwd=SOURCE, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout[-5000:]}{result.stderr}"
    return result.stdout


def follow_the_page(cross_file):
    blocks = re.findall(r"^```sh\n(.*?)^```", (SOURCE / "docs/other-systems.md").read_text(), re.M | re.S)
    (block,) = (block for block in blocks if cross_file in block)
    return [shell(command) for command in block.splitlines()][-1]


@pytest.fixture(scope="module")
def arm_engines():
    return follow_the_page("cross/aarch64.ini")


@pytest.fixture(scope="module")
def without_aes(tmp_path_factory):
    library = tmp_path_factory.mktemp("arm") / "without_aes.so"
    shell(f"aarch64-linux-gnu-gcc -shared -fPIC test/packaging/without_aes.c -o {library}")
    return library


@pytest.fixture
def arm(arm_engines, without_aes, tmp_path):
    """Runs the command on the least of Arm processors."""

    def run(*arguments):
        emulator = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", SYSROOT, "-E", f"LD_PRELOAD={without_aes}"]
        result = subprocess.run(
            [*emulator, ARM_BUILD / "trestle", *arguments, "--json"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout[:5000] + result.stderr
        assert "WARNING" not in result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run


def test_the_kernels_are_neon_and_nothing_else(arm, arm_engines):
    assert re.search(r"cpu .*\d+ cores, NEON$", arm_engines, re.M | re.I)
    assert re.search(r"NEON$", next(each["detail"] for each in arm("engines") if each["name"] == "cpu"), re.I)
    code = shell(f"aarch64-linux-gnu-objdump -dC {ARM_BUILD}/contexts/cpu/libtrestle-cpu.a")
    assert set(re.findall(r"trestle::cpu::N_(\w+)::", code)) == {"NEON"}
    assert re.search(r"\tfmla\tv\d+\.4s", code)
    code += shell(f"aarch64-linux-gnu-objdump -d {SYSROOT}/usr/lib/aarch64-linux-gnu/libhwy_contrib.so")
    assert not re.search(r"\t(aes|pmull|sha[12])\w*\t", code)


def test_a_products_sums_stay_in_registers(arm_engines):
    kernels = ARM_BUILD / "contexts/cpu/libtrestle-cpu.a.p/product_microkernel.cpp.o"
    code = shell(f"aarch64-linux-gnu-objdump -d {kernels}")
    loops = [run for run in re.split(r"\t(?:b|b\.\w+|cbn?z|ret)\s", code) if run.count("\tfmla\t") == 6 * 4]
    assert loops
    assert not any(re.search(r"\tst[rp]\tq", loop) for loop in loops)


def test_arm_conforms(arm):
    (report,) = arm("check-engine", "cpu")
    assert report["failures"] == []
    assert report["passed"] > 1000
    assert not report["lacks"]
    runs_as = {op["op"]: op["runs_as"] for op in report["ops"]}
    for op in "matmul", "conv2d", "integer_conv2d", "stored_product", "sort":
        assert runs_as[op].startswith("native"), op


def test_arm_trains_as_this_machine_does(arm, trestle):
    random = np.random.default_rng(0)
    labels = random.integers(0, 4, 100)
    images = random.normal(size=(4, 3, 12, 12))[labels] + 3 * random.normal(size=(100, 3, 12, 12))
    np.save(trestle.folder / "x.npy", np.float32(images))
    np.save(trestle.folder / "y.npy", labels)
    (trestle.folder / "model.ini").write_text(MODEL)
    train = ["train", "model.ini", "--engine", "cpu", "--threads", "3", "--save"]
    here = [epoch["loss"] for epoch in trestle.json(*train, "here.safetensors")]
    there = [epoch["loss"] for epoch in arm(*train, "there.safetensors")]
    assert there[-1] < there[0] / 2
    assert there == pytest.approx(here, rel=1e-4)
    ours, theirs = (load_file(trestle.folder / f"{name}.safetensors") for name in ("here", "there"))
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(theirs[name], ours[name], rtol=1e-3, atol=1e-4, err_msg=name)


def test_arm_flushes_subnormal_results(arm, tmp_path):
    (tmp_path / "square.ini").write_text(
        "[Model]\n[x]\ntype = input\ninput_shape = 2\n[square]\ntype = multiply\ninput_layers = x,x\n"
    )
    np.save(tmp_path / "x.npy", np.float32([[2.0**-60, 2.0**-70]]))
    arm("predict", "square.ini", "--engine", "cpu", "--input", "x.npy", "--output", "y.npy")
    assert np.load(tmp_path / "y.npy").ravel().tolist() == [2.0**-120, 0]


def test_the_core_links_for_windows():
    follow_the_page("cross/windows.ini")
    program = shell("x86_64-w64-mingw32-objdump -p build-windows/cross/windows/example.exe")
    assert "pei-x86-64" in program
    assert set(re.findall(r"dll name: (\S+)", program.lower())) == {"kernel32.dll", "msvcrt.dll"}
    assert "LoadLibraryExW" in program
