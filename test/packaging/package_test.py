"""What scripts/package and scripts/npm-pack make. Nothing is installed on this machine."""

import functools
import re
import shutil
import subprocess

import pytest


@pytest.fixture(scope="module")
def make_packages(source, tmp_path_factory):
    command = [source / "scripts/package", tmp_path_factory.mktemp("packages")]
    return functools.cache(lambda: subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True))


@pytest.fixture
def packages(slow, make_packages):
    if not shutil.which("dpkg-deb"):
        pytest.skip("packages are built on Debian or Ubuntu")
    return make_packages().stdout.splitlines()


def test_the_archive_trains_with_its_own_libraries(packages, user, example, source, trestle):
    shutil.copy(packages[0], user.folder)
    assert user.run("sh", "-ec", example("tar xf")) == trestle.run("--version").stdout
    tree = next(user.folder.glob("trestle-*/")).rename(user.folder / "moved")
    user.train(tree / "bin/trestle")
    engines = user.attempt(tree / "bin/trestle", "engines")
    assert (engines.stdout, engines.stderr) == (trestle.run("engines").stdout, "")
    user.check_bundle(tree, tree / "bin/trestle", tree / "lib/libtrestle.so", *tree.glob("lib/*-plugins/*"))
    assert "TRESTLE_TESTS" not in user.run("objdump", "-p", tree / "lib/libtrestle.so")

    flags = user.run(
        "pkg-config", "--cflags", "--libs", "trestle-api", PKG_CONFIG_PATH=tree / "lib/pkgconfig"
    )
    user.run("cc", source / "Applications/PlainC/main.c", *flags.split(), "-o", "plain_c")
    assert "(0.3, -0.2) is inside" in user.run("./plain_c")


def test_the_debian_package_trains_and_names_what_it_needs(packages, user):
    tree = user.folder / "tree"
    user.run("dpkg-deb", "--raw-extract", packages[1], tree)
    user.train(tree / "usr/bin/trestle")
    user.run("env", "-C", tree, "md5sum", "--check", "DEBIAN/md5sums")
    licences = (tree / "usr/share/doc/trestle/copyright").read_text()
    assert "nlohmann" in licences
    assert ("==== cub\n" in licences) == any(tree.rglob("libtrestle_cuda.so"))

    libraries = tree / "usr/lib" / user.run("cc", "-print-multiarch").strip()
    binaries = [tree / "usr/bin/trestle", libraries / "libtrestle.so", *libraries.glob("trestle/*")]
    headers = user.run("objdump", "-ph", *binaries)
    assert re.search(r"SONAME +libtrestle\.so\.\d", headers)
    assert ".symtab" not in user.run("readelf", "-S", *binaries)

    def field(name):
        return set(
            re.findall(r"(?:^|, )([^ ,]+)", user.run("dpkg-deb", "--field", packages[1], name).strip())
        )

    # Exactly the owners of what is linked, and so nothing of MPI, OpenCL or CUDA.
    needed = set(re.findall(r"NEEDED +(\S+)", headers)) - {path.name for path in tree.rglob("*")}
    owners = user.run("dpkg-query", "--search", *(f"*/{libraries.name}/{name}" for name in needed))
    assert field("Depends") == set(re.findall(r"^([^ :]+):", owners, re.M))
    for module, start in ("opencl", "libclblast"), ("mpi", "libopenmpi"), ("cuda", "libcudnn"):
        is_named = any(name.startswith(start) for name in field("Recommends") | field("Suggests"))
        assert is_named == any(libraries.rglob(f"libtrestle_{module}.so"))


def test_the_npm_tarball_has_its_own_libraries(slow, user, trestle, binding, source):
    binding("node")
    name = user.run(source / "scripts/npm-pack", trestle.path.parent, "new folder").strip()
    user.run("tar", "xf", f"new folder/{name}")
    tree = user.folder / "package"
    user.check_bundle(tree, tree / "trestle.node", *tree.glob("lib/trestle-plugins/*"))


@pytest.mark.parametrize("argument", ["--help", "-Ddefault_library=static"])
def test_a_wrong_argument_gets_the_usage(user, source, argument):
    result = user.attempt(source / "scripts/package", argument)
    assert result.returncode == 2
    assert "usage: scripts/package" in result.stderr
