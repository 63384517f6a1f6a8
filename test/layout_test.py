"""Includes point one way, every source is built, and few files know the operating system."""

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


def files(source):
    return [path for folder in FOLDERS for path in (source / folder).rglob("*.[ch]*")]


def includes(source):
    for path in files(source):
        for header in re.findall(r'^#include [<"](.+?)[>"]', path.read_text(), re.MULTILINE):
            yield path.relative_to(source), header


def test_a_folder_includes_only_from_those_before_it(source):
    edges = {(path.parts[0], header.split("/")[0]) for path, header in includes(source)}
    assert ("model", "engine") in edges
    for user, used in edges:
        if used in FOLDERS and used != user:
            assert FOLDERS.index(used) < FOLDERS.index(user), f"{user} includes {used}"
            assert used != "contexts", f"{user} must reach contexts through the registry"


def test_a_source_is_listed_in_a_build_file(source):
    """A data set or a conformance case registers itself, so one that is left out would just be missing."""
    listed = set(source.glob("layers/*.cpp")) | {
        (build.parent / name).resolve()
        for folder in FOLDERS
        for build in [source / "meson.build", *(source / folder).rglob("meson.build")]
        for name in re.findall(r"'([\w./]+\.cpp)'", build.read_text())
    }
    assert [path for path in files(source) if path.suffix == ".cpp" and path not in listed] == []


def test_only_the_cuda_context_and_one_header_see_cuda(source):
    users = {
        path.parts[:2]
        for path, header in includes(source)
        if re.match(r"cuda|cublas|cudnn|nvrtc|cub/", header)
    }
    assert users == {("contexts", "cuda"), ("primitives", "cuda.cuh")}


def test_the_operating_system_is_called_from_few_files(source):
    system = (
        r"(sys|linux|arpa|netinet|mach)/|(unistd|fcntl|dlfcn|fnmatch|glob|dirent|poll|pthread|sched|signal|spawn|"
        r"termios|netdb|pwd|malloc|windows|winsock2|io|httplib)\.h"
    )
    users = {path.as_posix() for path, header in includes(source) if re.match(system, header)}
    # What the standard headers of glibc declare besides the standard's own, and Linux's files.
    calls = (
        r"\b(posix_\w+|pthread_\w+|on_exit|(un)?setenv|\w+time_r|mko?stemp|popen|fdopen|fileno|sigaction)\("
        r'|"/(proc|sys)/'
    )
    users |= {
        path.relative_to(source).as_posix() for path in files(source) if re.search(calls, path.read_text())
    }
    assert users == {
        "engine/system/posix.cpp",
        "engine/system/windows.cpp",
        # The sockets of `trestle serve`.
        "cli/connection.cpp",
        "cli/server.cpp",
        # Optional modules. The second does not link to the library.
        "engine/mpi/transport.cpp",
        "contexts/ptx/driver.cpp",
    }
