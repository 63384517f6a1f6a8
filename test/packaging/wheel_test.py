"""`pip install`, from the repository's last commit and from the wheel that makes."""

import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

USE = """import numpy, trestle
model = trestle.load("model.ini", weights="model.safetensors")
model.fit(epochs=1)
print(model.evaluate(numpy.load("x.npy"), numpy.load("y.npy")).accuracy)"""


def run(folder, *command):
    # Nothing of the checkout's environment may help.
    path = os.pathsep.join(each for each in os.get_exec_path() if ".venv" not in each)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {"PATH": path}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_pip_installs_the_package_and_the_command(slow, source, tmp_path):
    if not (source / ".git").exists():
        pytest.skip("this is not a Git checkout")
    # With the flags of build/, nearly every file comes from the compiler's cache.
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    run(tmp_path, *pip, "wheel", "--no-deps", "-Csetup-args=-Dwerror=true", f"git+file://{source}")
    (wheel,) = tmp_path.glob("trestle_nn-*-abi3-*.whl")
    assert {"trestle/_core.pyi", "trestle/py.typed"} < set(zipfile.ZipFile(wheel).namelist())
    run(tmp_path, sys.executable, "-m", "venv", "--without-pip", "own")
    run(tmp_path, *pip, "--python=own/bin/python", "install", "--no-compile", wheel)

    x = np.random.default_rng(0).normal(size=(500, 4))
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", x.argmax(1))
    run(tmp_path, "own/bin/trestle", "new", "x.npy", "--labels=y.npy")
    run(tmp_path, "own/bin/trestle", "train", "model.ini")
    assert float(run(tmp_path, "own/bin/python", "-c", USE)) > 0.9
    assert re.search(r"^ptx ", run(tmp_path, "own/bin/trestle", "engines"), re.M)

    (libraries,) = tmp_path.glob("own/lib/*/site-packages/.trestle_nn.mesonpy.libs")
    for file in (
        libraries / "libtrestle.so",
        libraries / "trestle/trestle",
        libraries.parent / "trestle/_core.abi3.so",
    ):
        (folders,) = re.findall(r"R(?:UN)?PATH +(\S+)", run(tmp_path, "objdump", "-p", file))
        assert all(folder.startswith("$ORIGIN") for folder in folders.split(":")), folders
