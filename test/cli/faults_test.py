"""A machine that runs short of memory or disk, processes that share a cache, and a very long run."""

import json
import re
import resource
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.settings import sets

MODEL = """[model] loss=cross batch_size=4 deterministic=true [optimizer] type=adam
    [train_set] type=random samples=16 [valid_set] type=random samples=4
    [wide] type=fully_connected input_shape=20 unit=64 activation=relu
    [drop] type=dropout dropout_rate=0.2
    [out] type=fully_connected unit=3 activation=softmax"""


@pytest.fixture(autouse=True)
def model(tmp_path):
    (tmp_path / "m.ini").write_text("\n".join(MODEL.split()))


def start(trestle, *arguments, limit=None, stdout=subprocess.PIPE):
    def restrict():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(limit[0], (limit[1], limit[1]))

    return subprocess.Popen(
        [trestle.path, *arguments],
        cwd=trestle.folder,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=restrict if limit else None,
    )


def test_wherever_memory_runs_out_there_is_a_message_and_no_litter(trestle):
    large = sets("wide.input_shape=1000 wide.unit=2000 model.threads=2")
    statuses = set()
    for mib in range(8, 160, 6):
        run = start(
            trestle, "train", "m.ini", "--save=m.safetensors", *large, limit=(resource.RLIMIT_DATA, mib << 20)
        )
        errors = run.communicate()[1]
        assert run.returncode == 0 or (run.returncode == 1 and "memory" in errors), (mib, errors)
        if run.returncode == 0:
            (trestle.folder / "m.safetensors").unlink()
        assert [path.name for path in trestle.folder.iterdir()] == ["m.ini"]
        statuses.add(run.returncode)
    assert statuses == {0, 1}


@pytest.mark.parametrize(
    "command",
    [
        "train m.ini --save old.safetensors",
        "train m.ini --save old.bin",
        "predict m.safetensors --input x.npy --output old.npy",
        "convert m.safetensors new.onnx",
        "bench m.ini --seconds 0.01 --trace old.json",
    ],
)
def test_a_full_disk_is_an_error_and_loses_no_earlier_file(trestle, command):
    trestle.run("train", "m.ini", "--save=m.safetensors")
    np.save(trestle.folder / "x.npy", np.ones((100, 20), np.float32))
    if "old" in command:
        trestle.run(*command.split())
    before = {path.read_bytes() for path in trestle.folder.iterdir()}
    run = start(trestle, *command.split(), limit=(resource.RLIMIT_FSIZE, 1000))
    errors = run.communicate()[1]
    assert run.returncode == 1 and command.split()[-1] in errors, errors
    assert {path.read_bytes() for path in trestle.folder.iterdir()} == before


@pytest.mark.parametrize("command", ["summary m.ini", "train m.ini --json", "keys"])
def test_results_that_cannot_be_printed_are_an_error(trestle, command):
    with Path("/dev/full").open("w") as full:
        run = start(trestle, *command.split(), stdout=full)
    errors = run.communicate()[1]
    assert run.returncode == 1 and "No space left" in errors, errors


def test_processes_share_a_kernel_cache_in_any_state(trestle, engine, monkeypatch, tmp_path, request):
    if engine not in ("cuda", "opencl"):
        pytest.skip(f"{engine} keeps no kernels on disk")
    if engine == "opencl":
        request.getfixturevalue("slow")
    monkeypatch.setenv(
        "TRESTLE_OPENCL_KERNELS", "gpu"
    )  # Those for processors are left to the driver's cache.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def losses(processes):
        runs = [start(trestle, "train", "m.ini", "--json", "--engine", engine) for _ in range(processes)]
        return {json.loads(run.communicate()[0])["loss"] for run in runs}

    [expected] = losses(2)
    entries = list((tmp_path / "cache/trestle").iterdir())
    assert entries and not any(entry.suffix for entry in entries)
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert losses(2) == {expected}
    # Permissions do not stop root, but a file in the folder's place does.
    (tmp_path / "cache/trestle").rename(tmp_path / "cache/aside")
    (tmp_path / "cache/trestle").touch()
    assert losses(1) == {expected}


def test_memory_is_flat_over_100000_steps(trestle, engine, request):
    if engine != "cpu":
        request.getfixturevalue("slow")
    long = sets("model.epochs=101 train_set.samples=3999")
    run = start(
        trestle, "train", "m.ini", "--json", "--log=log", "--save=m.safetensors", "--engine", engine, *long
    )
    kib = []
    for _ in run.stdout:
        # The last epoch is there so that the process still runs after the others.
        if used := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{run.pid}/status").read_text()):
            kib.append(int(used[1]))
    assert run.wait() == 0 and len(kib) > 90
    assert max(kib[50:]) - max(kib[:10]) < 512
