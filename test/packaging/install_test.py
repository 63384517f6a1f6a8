"""An installed tree that has been moved: the command, and programs and plugins built against it."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

FLAGS = "-O2 -shared -fPIC"
CMAKE = """cmake_minimum_required(VERSION 3.18)
project(user C CXX)
find_package(Trestle 0.1 REQUIRED)
add_executable(spirals Spirals/main.cpp)
target_link_libraries(spirals Trestle::trestle)
add_library(minimal MODULE MinimalEngine/minimal.c)
target_link_libraries(minimal Trestle::plugin m)
"""
C_ONLY = """cmake_minimum_required(VERSION 3.18)
project(user C)
find_package(Trestle 0.1 REQUIRED)
add_executable(plain_c PlainC/main.c)
target_link_libraries(plain_c Trestle::api)
"""
RESIDUAL = """[model] loss=cross
    [stem] type=conv2d input_shape=3:8:8 filters=8 kernel_size=3,3 padding=same activation=relu
    [conv] type=conv2d filters=8 kernel_size=3,3 padding=same disable_bias=true [bn] type=batch_normalization
    [sum] type=addition input_layers=stem,bn [wave] type=snake
    [pool] type=pooling2d pooling=global_average flatten=true
    [out] type=fully_connected unit=4 activation=softmax"""
SHORT_RUN = """--set=model.batch_size=4 --set=model.epochs=2 --set=train_set.type=random
    --set=optimizer.type=sgd --set=optimizer.momentum=0.9 --set=learningratescheduler.type=constant
    --set=learningratescheduler.learning_rate=0.05 --set=train_set.samples=6"""


@pytest.fixture(params=["installed", "installed_static"])
def tree(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def folder(tmp_path, source):
    return shutil.copytree(source / "Applications", tmp_path / "user")


@pytest.fixture
def with_space(tree, tmp_path):
    """The tree, by a name that flags must quote."""
    (tmp_path / "with space").symlink_to(tree.prefix)
    return tmp_path / "with space"


def build_with_cmake(tree, folder, project, prefix):
    (folder / "CMakeLists.txt").write_text(project)
    tree.shell(f"cmake -B out -G Ninja '-DCMAKE_PREFIX_PATH={prefix}' && cmake --build out", folder)


def test_plugins_built_through_pkg_config_train_like_the_cpu(tree, folder, source):
    flags = "$(pkg-config --cflags --libs trestle-plugin)"
    tree.shell(f"cc {FLAGS} MinimalEngine/minimal.c {flags} -lm -o minimal.so", folder)
    tree.shell(f"c++ -std=c++20 {FLAGS} CustomLayer/snake.cpp {flags} -o snake.so", folder)
    assert "libtrestle" not in tree.shell("ldd minimal.so", folder)
    (folder / "residual.ini").write_text("\n".join(RESIDUAL.split()))
    (folder / "cnn.ini").write_text(
        (source / "benchmarks/ini/cnn.ini").read_text().replace("[out]", "[wave]\ntype=snake\n[out]")
    )
    for model in "cnn", "residual":
        for engine in "cpu", "minimal":
            options = (
                f"--plugin minimal.so --plugin snake.so --engine {engine} --save {model}-{engine}.safetensors"
            )
            tree.shell(f"trestle train {model}.ini {options} {' '.join(SHORT_RUN.split())}", folder)
        ours, expected = (
            load_file(folder / f"{model}-{engine}.safetensors") for engine in ("minimal", "cpu")
        )
        assert expected["wave:frequency"] != 1
        for key in expected:
            np.testing.assert_allclose(ours[key], expected[key], atol=1e-4, err_msg=key)


def test_programs_build_through_pkg_config_and_cmake(tree, folder, with_space):
    tree.shell("c++ -std=c++20 Spirals/main.cpp $(pkg-config --cflags --libs trestle) -o spirals", folder)
    assert "accuracy 1" in tree.shell("./spirals", folder)
    build_with_cmake(tree, folder, CMAKE, with_space)
    assert "accuracy 1" in tree.shell("out/spirals", folder)
    assert "five plain C kernels" in tree.shell("trestle engines --plugin out/libminimal.so", folder)


def test_a_program_for_nntrainer_needs_only_other_flags(tree, folder, source):
    program = source / "test/packaging/nntrainer_program.cpp"
    tree.shell(f"c++ -std=c++20 {program} $(pkg-config --cflags --libs trestle-api) -o stripes", folder)
    assert tree.shell("./stripes", folder).endswith("epoch 20, accuracy 100\na column\n")


def test_c_programs_build_through_pkg_config_and_cmake(tree, folder, with_space):
    path = next(with_space.rglob("pkgconfig"))
    flags = tree.shell(f"PKG_CONFIG_PATH='{path}' pkg-config --cflags --libs trestle-api", folder).strip()
    tree.shell(f"cc -std=c99 -Wall -Wextra -pedantic -Werror PlainC/main.c {flags} -o plain_c", folder)
    build_with_cmake(tree, folder, C_ONLY, with_space)
    for program in "./plain_c", "out/plain_c":
        assert "(0.3, -0.2) is inside" in tree.shell(program, folder)


def test_nothing_points_back_at_the_checkout(tree, folder, source):
    libraries = tree.shell(
        f"ldd $(find {tree.prefix} -type f -name 'libtrestle*.so' -o -path '*/bin/trestle')", folder
    )
    assert "libhwy" in libraries
    assert "not found" not in libraries
    assert str(source) not in libraries
    assert str((source / ".venv").resolve()) not in libraries


def test_the_built_plugins_are_installed_and_found(installed, trestle):
    assert installed.shell("trestle engines", trestle.folder) == trestle.run("engines").stdout
