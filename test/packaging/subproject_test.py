"""A Meson project that has Trestle as a subproject."""

import json
import os
import shutil

# The compiler's cache goes by the names of files. So this compiles Trestle's from build/, under
# the names that they have there.
LAUNCHER = r"""#!/bin/bash
[[ " $* " == *" -c ../subprojects/trestle/"* ]] || exec "$@"
set -- "${@//..\/subprojects\/trestle/..}"
set -- "${@/#subprojects/$PWD/subprojects}"
set -- "${@/#-Isubprojects/-I$PWD/subprojects}"
set -- "${@/#*\/subprojects\/trestle\/.venv/$SOURCE/.venv}"
cd "$SOURCE/build" && exec ccache "$@"
"""


def test_a_program_trains_with_the_subproject(slow, user, source, example):
    (user.folder / "subprojects").mkdir()
    (user.folder / "subprojects/trestle").symlink_to(source)
    (user.folder / "meson.build").write_text(example("project("))
    shutil.copy(source / "Applications/Spirals/main.cpp", user.folder)
    launcher = user.folder / "launcher"
    launcher.write_text(LAUNCHER)
    launcher.chmod(0o755)
    user.environment |= {"PATH": os.environ["PATH"], "SOURCE": source, "CXX": f"{launcher} c++"}

    options = ["--force-fallback-for=trestle", "--fatal-meson-warnings", "-Dtrestle:werror=true"]
    user.run("meson", "setup", "out", *options, "-Dtrestle:opencl=disabled", "-Dtrestle:ptx=disabled")
    targets = json.loads(user.run("meson", "introspect", "out", "--targets"))
    assert {each["name"] for each in targets if each["type"] == "executable"} == {"app", "trestle"}
    assert not [each for each in targets if "bindings" in each["defined_in"]]
    user.run("ninja", "-C", "out", "app")
    assert "accuracy 1" in user.run("out/app")
