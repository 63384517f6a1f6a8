"""Includes point one way."""

import re

# A folder may include from itself and from those before it.
FOLDERS = [
    "graph",
    "engine",
    "primitives",
    "contexts",
    "tensor",
    "formats",
    "layers",
    "data",
    "model",
    "convert",
    "language",
    "api",
    "conformance",
    "bindings",
    "cli",
]


def includes(source):
    for folder in FOLDERS:
        for path in (source / folder).rglob("*.[ch]*"):
            for header in re.findall(r'^#include [<"](.+?)[>"]', path.read_text(), re.MULTILINE):
                yield path.relative_to(source), header


def test_a_folder_includes_only_from_those_before_it(source):
    edges = {(path.parts[0], header.split("/")[0]) for path, header in includes(source)}
    assert ("model", "engine") in edges
    for user, used in edges:
        if used in FOLDERS and used != user:
            assert FOLDERS.index(used) < FOLDERS.index(user), f"{user} includes {used}"
            assert used != "contexts", f"{user} must reach contexts through the registry"


def test_only_the_cuda_context_and_one_header_see_cuda(source):
    users = {
        path.parts[:2]
        for path, header in includes(source)
        if re.match(r"cuda|cublas|cudnn|nvrtc|cub/", header)
    }
    assert users == {("contexts", "cuda"), ("primitives", "cuda.cuh")}
