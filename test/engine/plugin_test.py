"""Plugins as their authors and users meet them: loading, refusals, devices and check-engine."""

import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

MODEL = """[model] loss=cross epochs=2 batch_size=4 [optimizer] type=sgd learning_rate=0.1
    [train_set] type=random samples=10
    [first] type=conv2d input_shape=2:5:5 filters=3 kernel_size=3,3 activation=tanh flatten=true
    [middle] type=dropout dropout_rate=0.1
    [last] type=fully_connected unit=3 activation=softmax"""


@pytest.fixture(autouse=True)
def model(tmp_path):
    (tmp_path / "m.ini").write_text("\n".join(MODEL.split()))


@pytest.fixture
def built(trestle):
    return lambda name: next(trestle.path.parent.rglob(f"lib{name}.so"))


@pytest.fixture
def faulty(built, monkeypatch):
    def arguments(fault):
        monkeypatch.setenv("TRESTLE_FAULT", fault)
        return ["--plugin", built("faulty")]

    return arguments


def losses(trestle, *arguments):
    return [epoch["loss"] for epoch in trestle.json("train", "m.ini", *arguments)]


def statuses(trestle, *arguments):
    return {engine["name"]: engine for engine in trestle.json("engines", *arguments)}


@pytest.mark.parametrize("fault", ["shorter_table", "longer_table", "null_optional_entries", "recording"])
def test_tables_of_other_ages_load_and_train(trestle, faulty, fault):
    arguments = [*faulty(fault), "--engine", "faulty"]
    assert losses(trestle, *arguments) == pytest.approx(losses(trestle), rel=1e-5)
    assert ("recorded" in trestle.run("bench", "m.ini", *arguments).stderr) == (fault == "recording")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("other_major", "ABI 2"),
        ("no_table", "no table"),
        ("no_upload", "'upload'"),
        ("taken_name", "taken"),
        ("other_release", "0.0.1"),
    ],
)
def test_a_bad_table_is_refused_by_name_and_the_host_goes_on(trestle, faulty, fault, reason):
    warning = trestle.run("train", "m.ini", *faulty(fault)).stderr
    assert "libfaulty.so" in warning
    assert reason in warning
    engines = statuses(trestle, *faulty(fault))
    assert engines["cpu"]["available"]
    assert reason in engines["libfaulty.so"]["detail"]


def test_files_that_are_no_plugins_harm_nothing(trestle, built, monkeypatch):
    folder = trestle.folder / "plugins"
    folder.mkdir()
    (folder / "a_text.so").write_text("not a library")
    libraries = subprocess.run(
        ["ldd", built("minimal")], capture_output=True, text=True, check=True
    ).stdout.split()
    shutil.copy(next(word for word in libraries if "/libm.so" in word), folder / "b_no_entry.so")
    shutil.copy(built("minimal"), folder / "c_good.so")
    monkeypatch.setenv("TRESTLE_PLUGIN_PATH", f"{folder}:{folder}/missing.so")
    engines = statuses(trestle)
    assert engines["minimal"]["available"]
    assert "no entry point" in engines["b_no_entry.so"]["detail"]
    assert not engines["a_text.so"]["available"]
    assert not engines["missing.so"]["available"]
    assert losses(trestle, "--engine", "minimal") == pytest.approx(losses(trestle), rel=1e-5)


def test_neither_the_current_folder_nor_a_model_file_loads_a_plugin(trestle, built, monkeypatch):
    shutil.copy(built("minimal"), trestle.folder)
    monkeypatch.setenv("TRESTLE_PLUGIN_PATH", ".::libminimal.so")
    assert "minimal" not in statuses(trestle)
    for engine in "minimal", trestle.folder / "libminimal.so":
        assert (
            "there is no engine"
            in trestle.run("train", "m.ini", f"--set=last.engine={engine}", status=2).stderr
        )
    assert statuses(trestle, "--plugin", "libminimal.so")["minimal"]["available"]


def test_a_plugin_has_several_devices(trestle, faulty):
    engines = statuses(trestle, *faulty(""))
    assert [engines[name]["detail"] for name in ("faulty", "faulty:1")] == ["device 0", "device 1"]
    placed = [*faulty(""), "--set=first.engine=faulty:0", "--set=middle.engine=faulty:1"]
    assert [layer["engine"] for layer in trestle.json("summary", "m.ini", *placed)[0]["layers"]] == [
        "faulty",
        "faulty:1",
        "cpu",
    ]
    assert losses(trestle, *placed) == pytest.approx(losses(trestle), rel=1e-5)
    assert "from 0 to 1" in trestle.run("train", "m.ini", *faulty(""), "--engine=faulty:2", status=2).stderr
    assert "engine: faulty" not in trestle.run("summary", "m.ini", *faulty(""), "--engine=auto").stderr


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("kernel_error", 1, ["[last]", "matmul", "on fire"]),
        ("no_device", 2, ["nothing is plugged in"]),
        ("no_matmul", 2, ["[last]", "no kernel for matmul"]),
    ],
)
def test_a_devices_trouble_reaches_the_user(trestle, faulty, fault, status, words):
    message = trestle.run("train", "m.ini", *faulty(fault), "--set=last.engine=faulty", status=status).stderr
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("fault", "words"),
    [("wrong_stride", "] is "), ("past_the_end", "after an output"), ("unwritten_tail", "at [0, 4] is -nan")],
)
def test_check_engine_catches_a_planted_fault_and_says_how_to_repeat_it(trestle, faulty, fault, words):
    report = trestle.run(
        "check-engine", "faulty", *faulty(fault), "--case", "matmul_7:13_by_13:5", status=1
    ).stdout
    assert words in report
    assert "f32[7, " in report or "f32[13, " in report
    repeat = shlex.split(report.split("repeat with: ")[1].splitlines()[0])
    assert trestle.run(*repeat[1:], status=1).stdout.endswith("0 passed, 1 failed, 0 skipped\n")
    faulty("")
    assert trestle.run(*repeat[1:]).stdout == "1 passed, 0 failed, 0 skipped\n"


def test_the_minimal_engine_is_minimal(source):
    text = (source / "Applications/MinimalEngine/minimal.c").read_text()
    assert len(text.splitlines()) <= 300
    assert text.count("(const TrestleLaunch* launch, TrestleError* error)") <= 8


def test_the_minimal_engine_conforms(trestle, built, source):
    [report] = trestle.json("check-engine", "faster", "--plugin", built("faster"))
    assert (report["failed"], report["skipped"], list(report["lacks"])) == (0, 0, ["f16"])
    native = {op["op"] for op in report["ops"] if op["runs_as"] == "native"}
    assert native == {"map", "reduce", "matmul", "gather", "scatter_add", "conv2d"}
    assert all(op["us"] > 0 for op in report["ops"])

    # Every op that needs a kernel or a definition is in the table, and on the page for plugin authors.
    text = "".join(path.read_text() for path in (source / "graph/ops").glob("*.cpp"))
    declared = set(re.findall(r'const Op \w+\W+(?:name = |\w+\()"(\w+)"', text)) - {
        "reshape",
        "permute",
        "slice",
        "concat",
        "flip",
        "expand",
        "stack",
        "scaled_matmul",  # A plugin has no 8-bit floats.
    }
    declared.add("detach")
    assert {op["op"] for op in report["ops"]} == declared
    assert declared <= set(re.findall(r"`(\w+)`", (source / "docs/plugins.md").read_text()))


def test_a_custom_layer_and_optimizer_run_on_every_engine(trestle, built, engine):
    custom = [
        "--plugin",
        built("snake"),
        "--set=middle.type=snake",
        "--set=middle.dropout_rate=",
        "--set=optimizer.type=softsign",
    ]
    kernels = [
        row["kernel"]
        for row in trestle.json("bench", "m.ini", *custom, "--profile", "--engine", engine)[0]["profile"]
    ]
    assert ("snake" in kernels) == (engine == "cpu")
    for name in engine, "reference":
        trestle.run("train", "m.ini", *custom, "--engine", name, "--save", f"{name}.safetensors")
    ours, expected = (load_file(trestle.folder / f"{name}.safetensors") for name in (engine, "reference"))
    assert expected["middle:frequency"] != 1
    for key in expected:
        np.testing.assert_allclose(ours[key], expected[key], atol=1e-4)
    assert "softsign" in trestle.run("summary", f"{engine}.safetensors", status=2).stderr


@pytest.mark.parametrize(
    "engines", [("cpu", "opencl", "minimal", "reference"), ("cpu", "cuda", "opencl", "ptx")], ids="-".join
)
def test_one_model_on_four_engines_matches_the_cpu(trestle, built, source, engines):
    plugin = ["--plugin", built("minimal")]
    present = statuses(trestle, *plugin)
    for name in engines:
        if not present.get(name, {}).get("available"):
            pytest.skip(f"{name} is not available: {present.get(name, {}).get('detail', 'it was not built')}")
    text = (source / "benchmarks/ini/lenet.ini").read_text() + "[train_set]\ntype = random\nsamples = 64\n"
    (trestle.folder / "cpu.ini").write_text(text)
    for number, layer in enumerate(["in", "c1", "p1", "c2", "p2", "flat", "out"]):
        text = text.replace(f"[{layer}]", f"[{layer}]\nengine = {engines[(number + 1) % 4]}")
    (trestle.folder / "mixed.ini").write_text(text)
    assert {layer["engine"] for layer in trestle.json("summary", "mixed.ini", *plugin)[0]["layers"]} == set(
        engines
    )

    run = [
        "--set=model.epochs=5",
        "--set=optimizer.epsilon=1e-3",
        "--set=learningratescheduler.learning_rate=0.01",
    ]
    for name in "cpu", "mixed":
        trestle.run("train", f"{name}.ini", *plugin, *run, "--save", f"{name}.safetensors")
    ours, expected = (load_file(trestle.folder / f"{name}.safetensors") for name in ("mixed", "cpu"))
    for key in expected:
        np.testing.assert_allclose(ours[key], expected[key], atol=2e-5, err_msg=key)
