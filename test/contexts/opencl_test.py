"""What is particular to the opencl engine. Its ops are tested with those of every other engine."""

import subprocess

import pytest

MODEL = """[model] loss=mse epochs=2 batch_size=4 [optimizer] type=sgd learning_rate=0.1
    [train_set] type=random samples=8
    [first] type=fully_connected input_shape=5 unit=3 activation=tanh
    [last] type=fully_connected unit=2"""


@pytest.fixture(autouse=True)
def plugin(trestle, tmp_path):
    path = trestle.path.parent / "trestle-plugins" / "libtrestle_opencl.so"
    if not path.exists():
        pytest.skip("built without the opencl engine")
    (tmp_path / "m.ini").write_text("\n".join(MODEL.split()))
    return path


@pytest.fixture
def pocl(trestle):
    if "Portable Computing Language" not in devices(trestle)["opencl"]["detail"]:
        pytest.skip("the first OpenCL device is not PoCL's")


@pytest.fixture
def mock(trestle, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(next(trestle.path.parent.rglob("libmock_opencl.so"))))
    monkeypatch.setenv("OCL_ICD_PLATFORM_SORT", "none")


def devices(trestle):
    return {row["name"]: row for row in trestle.json("engines") if row["name"].startswith("opencl")}


def losses(trestle, *arguments):
    return [epoch["loss"] for epoch in trestle.json("train", "m.ini", *arguments)]


def test_it_does_not_link_to_trestle(plugin):
    needed = subprocess.run(["ldd", plugin], capture_output=True, text=True, check=True).stdout
    assert "libOpenCL" in needed
    assert "libtrestle" not in needed


def test_gpus_come_first_whatever_the_order_of_platforms(trestle, mock):
    assert {name: row["detail"] for name, row in devices(trestle).items()} == {
        "opencl": "discrete, Mock",
        "opencl:1": "integrated, Mock",
        "opencl:2": "processor, Mock",
    }


def test_a_device_without_doubles_says_so(trestle, mock):
    [report] = trestle.json("check-engine", "opencl", "--case", "softmax/f64")
    assert report["lacks"] == {"f64": 1}


def test_a_failure_has_its_opencl_name(trestle, mock):
    assert "CL_OUT_OF_RESOURCES" in trestle.run("train", "m.ini", "--engine", "opencl", status=1).stderr


def test_no_platform_is_a_plain_reason(trestle, monkeypatch, tmp_path):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    assert "no OpenCL platform is installed" in devices(trestle)["opencl"]["detail"]
    assert "no OpenCL platform" in trestle.run("train", "m.ini", "--engine", "opencl", status=2).stderr


def test_a_processor_is_not_taken_for_a_gpu(trestle, pocl):
    result = subprocess.run(
        [trestle.path, "summary", "m.ini", "--engine", "gpu", "--json"],
        cwd=trestle.folder,
        capture_output=True,
    )
    assert b'"opencl"' not in result.stdout
    assert result.returncode == 0 or b"no GPU engine" in result.stderr


def test_layers_on_two_devices_match_the_cpu(trestle, pocl, monkeypatch):
    monkeypatch.setenv("POCL_DEVICES", "basic pthread")
    assert list(devices(trestle)) == ["opencl", "opencl:1"]
    split = losses(trestle, "--engine", "opencl", "--set", "last.engine=opencl:1")
    assert split == pytest.approx(losses(trestle), rel=1e-5)


def test_a_compile_error_comes_with_the_layer_and_the_log(trestle, pocl, monkeypatch):
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-Dlane=1")
    message = trestle.run("train", "m.ini", "--engine", "opencl", status=1).stderr
    for part in ["[first]", "CL_BUILD_PROGRAM_FAILURE", "expected identifier"]:
        assert part in message


def test_binaries_are_cached_and_damaged_ones_are_replaced(trestle, pocl, monkeypatch, tmp_path):
    monkeypatch.setenv("TRESTLE_OPENCL_KERNELS", "gpu")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def check():
        trestle.run("check-engine", "opencl", "--case", "map_abs/f32")
        [entry] = (tmp_path / "trestle").iterdir()
        return entry

    entry = check()
    first = entry.stat()
    assert check().stat().st_ino == first.st_ino
    entry.write_bytes(entry.read_bytes()[:-100])
    assert check().stat().st_size > first.st_size - 100


@pytest.mark.parametrize(
    "case",
    [
        "reduce_70001_over_0/f32",
        "reduce_5000:40_over_0/bf16",
        "layer_norm_70:768_over_1/f32",
        "pool_overlapping/f16",
        "scatter_add/strided",
        "conv_layer_first/f32",
        "matmul_101:300_by_300:270/f32",
    ],
)
def test_the_kernels_for_gpus_conform(trestle, pocl, monkeypatch, case):
    monkeypatch.setenv("TRESTLE_OPENCL_KERNELS", "gpu")
    assert trestle.json("check-engine", "opencl", "--case", case)[0]["passed"] == 1


def test_clblast_takes_large_products_on_a_gpu(trestle, pocl, monkeypatch):
    monkeypatch.setenv("TRESTLE_OPENCL_KERNELS", "gpu")
    monkeypatch.setenv("POCL_MAX_PTHREAD_COUNT", "2")
    settings = [
        "model.batch_size=70",
        "train_set.samples=70",
        "first.input_shape=65",
        "first.unit=67",
        "last.unit=66",
    ]
    large = [word for setting in settings for word in ["--set", setting]]
    assert losses(trestle, *large, "--engine", "opencl") == pytest.approx(losses(trestle, *large), rel=1e-5)
    assert "matmul_clblast" in trestle.run("bench", "m.ini", *large, "--engine", "opencl", "--profile").stdout
