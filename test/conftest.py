"""Fixtures for the tests that drive the built command, which $TRESTLE names."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parent.parent
PROGRAM = Path(os.environ.get("TRESTLE", SOURCE / "build" / "trestle")).resolve()
BINDINGS = PROGRAM.parent / "bindings"
sys.path.insert(0, str(BINDINGS / "python"))

# mpirun must also work in a container with few cores. Its other transports only take time to rule out.
os.environ |= {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_pml": "ob1",
}
# On a GPU, JAX would round its products to tf32, and take most of the memory.
os.environ["JAX_PLATFORMS"] = "cpu"


class Command:
    """Runs the command in one folder."""

    path = PROGRAM

    def __init__(self, folder):
        self.folder = folder

    def run(self, *arguments, status=0, **options):
        result = subprocess.run(
            [PROGRAM, *map(str, arguments)], cwd=self.folder, capture_output=True, text=True, **options
        )
        assert result.returncode == status, result.stderr
        return result

    def json(self, *arguments):
        return [json.loads(line) for line in self.run(*arguments, "--json").stdout.splitlines()]


ENGINES = {engine["name"]: engine for engine in Command(SOURCE).json("engines")}


@pytest.fixture
def trestle(tmp_path):
    return Command(tmp_path)


@pytest.fixture(scope="module")
def module_trestle(tmp_path_factory):
    return Command(tmp_path_factory.mktemp("module"))


@pytest.fixture(params=ENGINES)
def engine(request):
    if not ENGINES[request.param]["available"]:
        pytest.skip(f"{request.param} is not available: {ENGINES[request.param]['detail']}")
    return request.param


@pytest.fixture(scope="session")
def source():
    return SOURCE


@pytest.fixture
def shared():
    folder = Path(os.environ.get("TRESTLE_SHARED", SOURCE.parent / "shared"))
    if not (folder / "nntrainer").is_dir():
        pytest.skip("nntrainer's files are not in ../shared")
    return folder


@pytest.fixture
def slow():
    if os.environ.get("TRESTLE_FULL") != "1":
        pytest.skip("slow; runs with scripts/test --full")


@pytest.fixture(scope="session")
def binding():
    def folder_of(language):
        if not (BINDINGS / language).is_dir():
            pytest.skip(f"this build has no bindings for {language}")
        return BINDINGS / language

    return folder_of


class Installation:
    """A build, installed and then moved elsewhere."""

    def __init__(self, build, folder):
        self.prefix = folder / "moved"
        subprocess.run(
            ["meson", "install", "-C", build, "--no-rebuild", "--quiet", "--destdir", folder / "stage"],
            check=True,
        )
        next((folder / "stage").rglob("bin/trestle")).parent.parent.rename(self.prefix)
        self.environment = os.environ | {
            "PATH": f"{self.prefix / 'bin'}:{os.environ['PATH']}",
            "PKG_CONFIG_PATH": str(next(self.prefix.rglob("pkgconfig"))),
            "PYTHONPATH": str(BINDINGS / "python"),
        }

    def shell(self, command, folder):
        result = subprocess.run(
            command, shell=True, cwd=folder, env=self.environment, capture_output=True, text=True
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        return result.stdout


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    if not (PROGRAM.parent / "meson-private").is_dir():
        pytest.skip("the command is not in a build folder that can be installed")
    return Installation(PROGRAM.parent, tmp_path_factory.mktemp("install"))


@pytest.fixture
def installed_static(slow, tmp_path):
    build = SOURCE / "build-static"
    options = [
        "-Ddefault_library=static",
        "-Denable-tests=false",
        "-Denable-applications=false",
        "-Dwerror=true",
    ]
    subprocess.run(["meson", "setup", "--reconfigure", build, SOURCE, *options], check=True)
    subprocess.run(["ninja", "-C", build], check=True)
    return Installation(build, tmp_path)
