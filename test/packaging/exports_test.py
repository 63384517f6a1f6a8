"""Only the public API is exported: what the installed headers declare, and all of that."""

import json
import re
import subprocess

import pytest


def output_of(*command, text=None):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def exports_of(file):
    """Each symbol with the node of its version."""
    lines = re.findall(r"^\w+ [^A] (\w+)(?:@@(\S+))?$", output_of("nm", "-D", "--defined-only", file), re.M)
    return dict(lines)


def names_of(symbols):
    """Demangled, without parameters, and with a class standing for its vtable and the like."""
    lines = output_of("c++filt", "-p", text="\n".join(symbols)).splitlines()
    return [re.sub(r"^[a-z ]+ for |\[abi:\w+\]", "", line) for line in lines]


@pytest.fixture(scope="module")
def headers(installed):
    folder = installed.prefix / "include/trestle"
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.*")}


@pytest.fixture(scope="module")
def library(installed):
    return next(installed.prefix.rglob("libtrestle.so"), None) or pytest.skip("the library is static")


def test_the_installed_headers_are_complete_and_not_internal(headers):
    assert {"model/model.h", "tensor/tensor.h", "api/nntrainer.h"} < set(headers)
    assert not [
        name for name in headers if re.match(r"contexts/|engine/plan|convert/onnx/(imp|ops|wri)", name)
    ]
    for name, text in headers.items():
        for included in re.findall(r'^#include "(.+)"', text, re.M):
            assert {included, f"{name.rpartition('/')[0]}/{included}"} & set(headers), f"{name}: {included}"


def test_no_other_projects_symbol_and_no_kernel_or_pass_is_exported(library):
    for file in library, *library.parent.glob("libtrestle_cuda.so"):
        for name in names_of(exports_of(file)):
            assert re.match(r"trestle|ml::train::|nntrainer::|ml_", name), name
            assert not re.match(
                r"trestle::(cpu::|onnx::Importer|(lower|legalize|join[A-Z]\w+|placeUpdates)$)", name
            )


def test_a_symbol_is_public_only_if_an_installed_header_declares_it(library, headers):
    words = set(re.findall(r"\w+", re.sub("//.*", "", " ".join(headers.values()))))
    public = [symbol for symbol, node in exports_of(library).items() if re.fullmatch(r"TRESTLE_[\d.]+", node)]
    assert {"trestle::Model::train", "trestle::InputError", "ml_train_model_run"} < set(names_of(public))
    for name in names_of(public):
        assert set(re.match(r"[\w:]+", name)[0].split("::")[:2]) <= words, name


def test_all_that_an_installed_header_declares_is_exported(library, headers, trestle):
    build, exported, checked = trestle.path.parent, exports_of(library), 0
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if header := headers.get(entry["file"].removeprefix("../").replace(".cpp", ".h")):
            symbols = re.findall(r" [TDBR] (\w+)", output_of("nm", "-g", build / entry["output"]))
            words = set(re.findall(r"\w+", re.sub("//.*", "", header)))
            for symbol, name in zip(symbols, names_of(symbols), strict=True):
                if set(re.findall(r"\w+", name)) <= words:
                    assert symbol in exported, name
                    checked += 1
    assert checked > 500


def test_a_module_exports_only_its_entry_point(library, trestle):
    entry_points = {
        "libtrestle_mpi.so": "trestleConnect",
        "libtrestle_nccl.so": "trestleConnectNccl",
        "trestle-plugins/libtrestle_opencl.so": "trestle_plugin",
        "trestle-plugins/libtrestle_ptx.so": "trestle_plugin",
        "bindings/python/trestle/_core.abi3.so": "PyInit__core",
        "bindings/node/trestle.node": "napi_register_module_v1",
    }
    built = [name for name in entry_points if (trestle.path.parent / name).exists()]
    if not built:
        pytest.skip("this build has no modules")
    for name in built:
        exported = set(exports_of(trestle.path.parent / name)) - {"node_api_module_get_api_version_v1"}
        assert exported == {entry_points[name]}
