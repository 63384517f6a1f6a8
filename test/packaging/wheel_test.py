"""`pip install`, from the repository's last commit and from the wheel that makes."""

import re
import sys
import zipfile

import pytest

USE = """import numpy, trestle
model = trestle.load("model.ini", weights="model.safetensors")
model.fit(epochs=1)
print(model.evaluate(numpy.load("x.npy"), numpy.load("y.npy")).accuracy)"""
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def install_and_train(user, name, *arguments):
    user.run(sys.executable, "-m", "venv", "--without-pip", name)
    user.run(*PIP, f"--python={name}/bin/python", "install", "--no-compile", "--cache-dir=cache", *arguments)
    (user.folder / "model.ini").unlink(missing_ok=True)
    user.train(f"{name}/bin/trestle")
    assert float(user.run(f"{name}/bin/python", "-c", USE)) > 0.9


def test_pip_installs_the_package_and_the_command(slow, source, user):
    if not (source / ".git").exists():
        pytest.skip("this is not a Git checkout")
    # pip keeps the wheel of a named commit. With the flags of build/, its objects come from ccache.
    commit = user.run("git", "-C", source, "rev-parse", "HEAD").strip()
    install_and_train(user, "first", "-Csetup-args=-Dwerror=true", f"git+file://{source}@{commit}")
    (wheel,) = user.folder.glob("cache/**/trestle_nn-*-abi3-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"trestle/_core.pyi", "trestle/py.typed"} < set(names)
    assert all(re.match(r"\.?trestle[^/]*/", name) for name in names)

    install_and_train(user, "second", wheel)
    assert re.search(r"^ptx ", user.run("second/bin/trestle", "engines"), re.M)
    (libraries,) = user.folder.glob("second/lib/*/site-packages/.trestle_nn.mesonpy.libs")
    binaries = [libraries / "trestle/trestle", libraries.parent / "trestle/_core.abi3.so"]
    binaries += [*libraries.glob("libtrestle.so.*"), *libraries.glob("trestle-plugins/*")]
    user.check_bundle(libraries.parent, *binaries)
    for file in binaries:
        for folders in re.findall(r"R(?:UN)?PATH +(\S+)", user.run("objdump", "-p", file)):
            assert all(folder.startswith("$ORIGIN") for folder in folders.split(":")), folders
