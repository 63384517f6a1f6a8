"""Several ranks compute what one process does, and fail as one."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.settings import sets

# Batches of 10 divide unevenly, and the last has 2 samples, so that some ranks get none.
COMMON = """
[Model]
epochs = 2
batch_size = 10
bucket_mib = 0.02
clip_grad_by_norm = 0.5
{model}
[Optimizer]
type = adam
learning_rate = 0.003
epsilon = 0.001

[train_set]
type = npy
path = {name}_x.npy
labels = {name}_y.npy
validation_split = 0.256
"""

MODELS = {
    "cnn": COMMON.format(model="loss = cross", name="cnn")
    + """random_crop = 1
random_flip = true

[conv1]
type = conv2d
input_shape = 3:8:8
filters = 13
kernel_size = 3,3
padding = same
disable_bias = true

[norm1]
type = batch_normalization
momentum = 0.8
activation = tanh

[conv2]
type = conv2d
filters = 11
kernel_size = 3,3
stride = 2,2
activation = tanh
flatten = true
weight_regularizer = l2norm
weight_regularizer_constant = 0.01

[drop]
type = dropout
dropout_rate = 0.3

[hidden]
type = fully_connected
unit = 17

[norm2]
type = batch_normalization

[out]
type = fully_connected
unit = 4
activation = softmax
""",
    "gpt": COMMON.format(model="", name="gpt")
    + """
[tokens]
type = embedding
input_shape = 1:1:9
in_dim = 37
out_dim = 32

[positions]
type = position_embedding

[block]
repeat = 2

[block/norm]
type = layer_normalization
axis = 3

[block/attention]
type = transformer_attention
num_heads = 2

[block/sum]
type = addition
input_layers = block, block/attention

[block/mlp]
type = feed_forward

[head]
type = token_head
unit = 37
shared_from = tokens

[loss]
type = cross_tokens
""",
    "mlp": COMMON.format(model="loss = cross", name="mlp")
    + """
[hidden]
type = fully_connected
input_shape = 6
unit = 200
activation = tanh

[out]
type = fully_connected
unit = 3
activation = softmax
""",
}
SHARDED = "model.shard_optimizer=true"


def write_files(folder):
    random = np.random.default_rng(0)
    targets = random.integers(37, size=(43, 9))
    targets[np.arange(9) >= random.integers(10, size=(43, 1))] = -1  # Ranks get unequal numbers of tokens.
    data = {
        "cnn": (random.random((43, 3, 8, 8), np.float32) + 3, random.integers(4, size=43)),
        "gpt": (random.integers(37, size=(43, 9)), targets),
        "mlp": (random.random((43, 6), np.float32), random.integers(3, size=43)),
    }
    for name, (inputs, labels) in data.items():
        np.save(folder / f"{name}_x.npy", inputs)
        np.save(folder / f"{name}_y.npy", labels)
        (folder / f"{name}.ini").write_text(MODELS[name])


class Launcher:
    def __init__(self, trestle):
        self.folder, self.path = trestle.folder, trestle.path
        self.program = trestle.path.parent / "test/model/ranks_run"

    def start(self, ranks, *command):
        """With no ranks, there is no launcher."""
        launcher = ["mpirun", "-n", ranks]
        return subprocess.Popen(
            [*map(str, launcher if ranks else []), *map(str, command)],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, ranks, *command, status=0):
        return finish(self.start(ranks, *command), status)

    def train(self, ranks, model, *options, before=()):
        """The lines printed, and all that the checkpoint holds."""
        (self.folder / "out.safetensors").unlink(missing_ok=True)
        command = [self.path, "train", f"{model}.ini", "--json", "--save=out.safetensors", *options]
        output, _ = self.run(ranks, *before, *command)
        return [json.loads(line) for line in output.splitlines()], self.saved()

    def saved(self):
        return load_file(self.folder / "out.safetensors")


def finish(process, status):
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.terminate()
    assert process.returncode == status or (status is None and process.returncode != 0), errors
    return output, errors


@pytest.fixture
def mpi(trestle):
    if not shutil.which("mpirun") or not (trestle.path.parent / "libtrestle_mpi.so").exists():
        pytest.skip("Open MPI is not installed, or the build has none")
    write_files(trestle.folder)
    return Launcher(trestle)


def assert_same_tensors(got, expected, tolerance=2e-5):
    assert got.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(got[name], values, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_same_run(got, expected, tolerance=2e-5):
    for line, wanted in zip(got[0], expected[0], strict=True):
        assert line | {"seconds": 0} == pytest.approx(wanted | {"seconds": 0}, rel=tolerance)
    assert_same_tensors(got[1], expected[1], tolerance)


@pytest.mark.parametrize("model", ["cnn", "gpt"])
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_match_one_process(mpi, model, ranks):
    alone = mpi.train(0, model)
    assert [line["samples"] for line in alone[0]] == [32, 32]
    assert_same_run(mpi.train(ranks, model), alone)
    assert_same_run(mpi.train(ranks, model, *sets(SHARDED)), alone)


MUON = ["optimizer/matrices.type=muon", "optimizer/matrices.weights=*mlp*weight*"]
VARIANTS = {
    "accumulated tokens": ("gpt", sets("model.accumulate_batches=2", SHARDED, "model.recompute=true"), 2e-5),
    "accumulated masks": ("cnn", sets("model.accumulate_batches=3"), 2e-5),
    "rounded activations": (
        "mlp",
        sets("model.quantize_weights=int8", "model.quantize_activations=uint8"),
        2e-4,
    ),
    "fewer samples than ranks": ("mlp", sets("model.batch_size=2"), 2e-5),
    "an optimizer that cannot be sharded": ("gpt", sets(*MUON, SHARDED), 2e-4),
    "a plugin among engines": (
        "cnn",
        [
            "--plugin={build}/Applications/libminimal.so",
            *sets("conv2.engine=minimal", "norm2.engine=minimal", "hidden.engine=reference", SHARDED),
        ],
        2e-5,
    ),
    "a loss that is a sum": (
        "mlp",
        sets(
            "model.loss=",
            "out.activation=",
            "loss.type=constant_derivative",
            "model.clip_grad_by_norm=0",
            "optimizer.epsilon=10",
        ),
        2e-5,
    ),
    "state without gradients": (
        "mlp",
        sets("model.loss=", "out.activation=", "knn.type=centroid_knn", "knn.num_class=3"),
        2e-5,
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_three_ranks_match_one_process_with(mpi, name):
    model, options, tolerance = VARIANTS[name]
    options = [option.format(build=mpi.path.parent) for option in options]
    assert_same_run(mpi.train(3, model, *options), mpi.train(0, model, *options), tolerance)


def test_an_overflow_on_one_rank_skips_the_step_on_all(mpi):
    targets = np.zeros((43, 3), np.float32)
    targets[15] = 1e8
    np.save(mpi.folder / "mlp_y.npy", targets)
    options = ["--precision=fp16", *sets("model.loss=mse", "model.loss_scale=64", "out.activation=", SHARDED)]
    options += sets("train_set.validation_split=")
    alone = mpi.train(0, "mlp", *options)
    assert alone[1]["run:loss_scale:skipped_steps"] == 2
    assert_same_run(mpi.train(3, "mlp", *options), alone, 2e-3)


def test_fp8_finds_its_units_again_on_another_count(mpi):
    """Shares of 32 rows are too few for fp8, so the checkpoint has no units for those of 64."""
    options = ["--precision=fp8", "--save=run.safetensors", "--resume", "--json"]
    options += sets("model.batch_size=128", "hidden.input_shape=64", "hidden.unit=64")
    options += sets("train_set.type=random", "train_set.path=", "train_set.labels=", "train_set.samples=1024")
    losses = []
    for ranks, epochs in (4, 2), (2, 4):
        output, _ = mpi.run(ranks, mpi.path, "train", "mlp.ini", *options, *sets(f"model.epochs={epochs}"))
        losses += [json.loads(line)["loss"] for line in output.splitlines()]
    alone, saved = mpi.train(0, "mlp", options[0], *options[4:], *sets("model.epochs=4"))
    assert losses == pytest.approx([line["loss"] for line in alone], rel=2e-3)
    assert_same_tensors(
        {"": load_file(mpi.folder / "run.safetensors")["hidden:weight"]}, {"": saved["hidden:weight"]}, 0.01
    )


def test_every_engine_takes_part(mpi, engine):
    if engine in ("cpu", "reference", "cuda"):
        pytest.skip("other tests have it")
    assert_same_run(mpi.train(2, "mlp", "--engine", engine, *sets(SHARDED)), mpi.train(0, "mlp"), 1e-4)


@pytest.mark.parametrize("model", ["cnn", "gpt"])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("settings", [[], [SHARDED]], ids=["whole", "sharded"])
def test_on_cuda(mpi, trestle, model, ranks, settings):
    """A rank with a GPU of its own uses NCCL, and ranks that share one go through the host."""
    gpus = sum(each["available"] for each in trestle.json("engines") if each["name"].startswith("cuda"))
    if gpus == 0:
        pytest.skip("there is no GPU")
    options = ["--engine=cuda", *sets("model.sync_batch_norm=true", "model.deterministic=true", *settings)]
    assert_same_run(mpi.train(ranks, model, *options), mpi.train(0, model), 1e-4)
    output, _ = mpi.run(
        ranks, mpi.path, "bench", f"{model}.ini", "--json", "--profile", "--seconds=0.01", *options
    )
    kernels = {entry["kernel"] for entry in json.loads(output)["profile"]}
    used = {"all_reduce", *(["reduce_scatter", "all_gather"] if settings else [])}
    assert {f"nccl {op}" if ranks <= gpus else op for op in used} <= kernels


def test_statistics_of_each_rank_are_averaged(mpi):
    (mpi.folder / "norm.ini").write_text(
        "[Model]\nloss=mse\nbatch_size=43\nsync_batch_norm=false\n[Optimizer]\ntype=sgd\n"
        "[train_set]\ntype=npy\npath=mlp_x.npy\nlabels=mlp_x.npy\nshuffle=false\n"
        "[norm]\ntype=batch_normalization\ninput_shape=6\nmomentum=0.5\n"
    )
    x = np.load(mpi.folder / "mlp_x.npy")
    variance = (22 * x[:22].var(0) + 21 * x[22:].var(0)) / 43
    _, saved = mpi.train(2, "norm")
    np.testing.assert_allclose(saved["norm:moving_mean"].ravel(), x.mean(0) / 2, rtol=1e-5)
    np.testing.assert_allclose(saved["norm:moving_variance"].ravel(), (1 + variance) / 2, rtol=1e-6)


@pytest.mark.parametrize("settings", [[], [SHARDED]])
def test_a_device_with_collectives_of_its_own(mpi, settings):
    _, alone = mpi.train(0, "cnn")
    mpi.run(3, mpi.program, "own_collectives", "cnn.ini", "model.engine=remote", *settings)
    assert_same_tensors(mpi.saved(), alone)


def test_each_rank_takes_its_own_gpu_and_its_share_of_the_cores(mpi, trestle):
    output, _ = mpi.run(4, "--bind-to", "none", mpi.program, "devices", "mlp.ini")
    cores = next(int(each["detail"].split()[0]) for each in trestle.json("engines") if each["name"] == "cpu")
    threads = max(cores // 4, 1)
    assert sorted(output.splitlines()) == [
        f"{r}: GPUs {r % 3} {(r + 1) % 3}, {threads} threads" for r in range(4)
    ]


def test_a_rank_gets_the_cores_that_mpirun_would_keep_from_it_even_through_a_script(mpi, trestle):
    output, _ = mpi.run(1, "sh", "-c", f"'{mpi.program}' cores mlp.ini; true")
    assert [output.strip()] == [each["detail"] for each in trestle.json("engines") if each["name"] == "cpu"]


def test_a_program_with_a_generator(mpi):
    mpi.run(0, mpi.program, "generator", "mlp.ini")
    alone = mpi.saved()
    mpi.run(4, mpi.program, "generator", "mlp.ini", SHARDED)
    assert_same_tensors(mpi.saved(), alone)


@pytest.mark.parametrize(
    ("scene", "message"),
    [
        ("unseeded_generator", "the ranks disagree on the generator's samples"),
        ("lone_save", "rank 0 is at a save, but rank 1 at the end of the program"),
    ],
)
def test_a_programs_mistake_is_an_error_and_not_a_hang(mpi, scene, message):
    assert message in mpi.run(2, mpi.program, scene, "mlp.ini", status=None)[1]


def test_evaluation_is_exact_and_only_rank_0_prints_and_writes(mpi):
    mpi.train(0, "gpt")
    command = [mpi.path, "eval", "out.safetensors", "--json"]
    alone = json.loads(mpi.run(0, *command)[0])
    assert json.loads(mpi.run(4, *command)[0]) == alone | {"loss": pytest.approx(alone["loss"], rel=1e-6)}

    _, errors = mpi.run(
        3, mpi.path, "train", "gpt.ini", "--save=out.safetensors", "--log=curves", *sets(SHARDED)
    )
    assert errors.splitlines() == [
        "3 ranks divide each batch of 10",
        "warning: out.safetensors was already there, and is now out.1.safetensors",
    ]
    assert len(list((mpi.folder / "curves").iterdir())) == 1


def test_buckets_leave_during_the_backward_pass(mpi, source):
    command = [mpi.path, "bench", source / "benchmarks/ini/cnn.ini", "--json", "--profile", "--seconds=0.01"]
    report = json.loads(mpi.run(2, *command, *sets("model.bucket_mib=1", "model.batch_size=4"))[0])
    kernels = [entry["kernel"] for entry in report["profile"]]
    exchanges = [i for i, kernel in enumerate(kernels) if kernel == "all_reduce"]
    last_product = max(i for i, kernel in enumerate(kernels) if "conv" in kernel)
    assert len(exchanges) == report["collectives"]
    assert exchanges[0] < last_product < exchanges[-1]
    assert kernels[exchanges[0] + 1] != "await"
    parameters = json.loads(mpi.run(0, mpi.path, "summary", command[2], "--json")[0])["parameters"]
    assert report["exchanged_mib"] == pytest.approx(parameters * 4 / 2**20, rel=0.01)


DISAGREEMENTS = {
    "--set=optimizer.learning_rate=0.1": "the model: rank 0 has 'optimizer.learning_rate = 0.003', but",
    "--set=train_set.labels=other.npy": "[train_set]: rank 0 has 'column 2, checksum",
    "--weights=out.safetensors": "the weights, which every rank must load: rank 0 has 'hidden:weight",
}


@pytest.mark.parametrize("option", DISAGREEMENTS)
def test_ranks_that_disagree_stop(mpi, option):
    mpi.train(0, "mlp")
    np.save(mpi.folder / "other.npy", np.load(mpi.folder / "mlp_y.npy")[::-1])
    command = [mpi.path, "train", "mlp.ini"]
    output, errors = mpi.run(1, *command, ":", "-n", 1, *command, option, status=2)
    assert (output, errors.count("error: ")) == ("", 1)
    assert f"error: the ranks disagree on {DISAGREEMENTS[option]}" in errors


def test_an_error_on_one_rank_ends_the_job(mpi):
    command = [mpi.path, "train", "mlp.ini"]
    _, errors = mpi.run(2, *command, ":", "-n", 1, *command, "--set=train_set.path=gone.npy", status=2)
    assert errors.count("error: ") == 1
    assert "error: rank 2: " in errors
    assert "gone.npy" in errors


def test_other_commands_and_other_launchers_are_refused(mpi):
    assert "only train, eval and bench" in mpi.run(2, mpi.path, "summary", "mlp.ini", status=2)[1]
    # As under an srun that gives MPI no way to find the other tasks.
    command = ["env", "SLURM_STEP_NUM_TASKS=4", mpi.path, "summary", "mlp.ini"]
    assert "started 4 processes, but MPI sees 1" in mpi.run(0, *command, status=1)[1]
    mpi.run(0, "env", "TRESTLE_MPI=0", *command)


def test_a_run_outside_a_launcher_loads_neither_library(mpi):
    _, log = mpi.run(0, "env", "LD_DEBUG=files", mpi.path, "train", "mlp.ini")
    assert "libtrestle.so" in log or "libc.so" in log
    assert "libmpi" not in log
    assert "libnccl" not in log


def children_of(process):
    tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
    return sorted(int(child) for task in tasks for child in task.read_text().split())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_loses_a_rank_resumes_on_another_count(mpi, number):
    options = ["--save=run.safetensors", *sets("model.save_steps=3", "optimizer.learning_rate=0.0003")]
    job = mpi.start(
        3, mpi.path, "train", "cnn.ini", "--json", *options, *sets(SHARDED, "model.epochs=100000")
    )
    assert json.loads(job.stdout.readline())["epoch"] == 1
    os.kill(children_of(job)[-1], number)
    began = time.monotonic()
    output, errors = finish(job, None)
    assert time.monotonic() - began < 20
    assert ("error: interrupted" in errors) == (number == signal.SIGTERM)

    epochs = sets(f"model.epochs={len(output.splitlines()) + 4}")
    again = [] if number == signal.SIGKILL else sets(SHARDED)
    _, errors = mpi.run(2, mpi.path, "train", "cnn.ini", "--resume", *options, *epochs, *again)
    assert "resuming" in errors
    _, alone = mpi.train(0, "cnn", options[-1], *epochs)
    assert_same_tensors(load_file(mpi.folder / "run.safetensors"), alone, 1e-4)


@pytest.fixture
def two_hosts():
    """Network namespaces at 10.77.0.1 and 10.77.0.2, joined by a cable and to nothing else."""
    names = [f"trestle-{os.getpid()}-{i}" for i in (1, 2)]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode
    ):
        pytest.skip("this user cannot create network namespaces")
    steps = [f"netns add {names[1]}", f"-n {names[0]} link add cable type veth peer cable netns {names[1]}"]
    for i, name in enumerate(names, 1):
        steps += [
            f"-n {name} {step}"
            for step in (f"address add 10.77.0.{i}/24 dev cable", "link set cable up", "link set lo up")
        ]
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_two_hosts(mpi, two_hosts):
    # What mpirun calls in place of ssh. With a host name of its own, the other side shares no memory.
    agent = mpi.folder / "agent"
    agent.write_text(
        f'#!/bin/sh\nshift\nexec ip netns exec {two_hosts[1]} unshare --uts sh -c "hostname second; $*"\n'
    )
    agent.chmod(0o755)
    here = ["ip", "netns", "exec", two_hosts[0]]
    launcher = ["mpirun", "--mca", "plm_rsh_agent", agent]
    hosts = ["--host", "10.77.0.1:2,10.77.0.2:1", "--bind-to", "none", "-n", 3]
    alone = mpi.train(0, "cnn")
    assert_same_run(mpi.train(0, "cnn", *sets(SHARDED), before=[*here, *launcher, *hosts]), alone)
    received = int(mpi.run(0, *here, "cat", "/sys/class/net/cable/statistics/rx_bytes")[0])
    assert received > 8 * sum(values.nbytes for name, values in alone[1].items() if name.endswith(":m")) / 2
