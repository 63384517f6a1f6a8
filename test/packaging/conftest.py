import json
import os
import re
import subprocess

import numpy as np
import pytest

# What docs/installing.md says that a machine must have.
SYSTEM = r"(ld-linux.*|lib(c|m|mvec|dl|pthread|rt|stdc\+\+|gcc_s|z|ssl|crypto))\.so"


class User:
    """Works in a folder outside the checkout, where nothing of the checkout's environment helps."""

    def __init__(self, folder):
        self.folder = folder
        path = os.pathsep.join(each for each in os.get_exec_path() if ".venv" not in each)
        self.environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        self.environment["PATH"] = path

    def attempt(self, *command, **variables):
        return subprocess.run(
            command, cwd=self.folder, env=self.environment | variables, capture_output=True, text=True
        )

    def run(self, *command, **variables):
        result = self.attempt(*command, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def train(self, program):
        """Leaves model.ini and model.safetensors, for x.npy and y.npy."""
        x = np.random.default_rng(0).normal(size=(500, 4))
        np.save(self.folder / "x.npy", x)
        np.save(self.folder / "y.npy", x.argmax(1))
        self.run(program, "new", "x.npy", "--labels=y.npy")
        epochs = self.run(program, "train", "model.ini", "--json").splitlines()
        assert max(json.loads(epoch)["valid_accuracy"] for epoch in epochs) > 0.9

    def check_bundle(self, tree, *binaries):
        """The binaries take all but the system's libraries from the tree, which has a licence for each."""
        found = dict(re.findall(r"(\S+) => (\S+)", self.run("ldd", *binaries)))
        assert {"libfmt", "libhwy", "libiniparser", "libsentencepiece"} < {
            name.split(".")[0] for name in found
        }
        for binary in binaries:
            for name, path in re.findall(r"(\S+) => (\S+)", self.run("ldd", binary)):
                assert path.startswith(str(tree)) != bool(re.match(SYSTEM, name)), f"{binary}: {path}"
        licences = " ".join(re.findall(r"^==== (.*)", next(tree.rglob("licences.txt")).read_text(), re.M))
        for name in "libhwy", "libiniparser", "libgomp", "nlohmann", "common-licenses/Apache-2.0":
            assert name in licences


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


@pytest.fixture(scope="session")
def example(source):
    """The block of docs/installing.md that has this text."""
    blocks = re.findall(r"^```.*?\n(.*?)^```", (source / "docs/installing.md").read_text(), re.M | re.S)
    return lambda text: next(block for block in blocks if text in block)
