"""Every example in the manual is run, here or by another test, or else is listed with the reason why not.

- The commands of `console` blocks are run, in their page's order, and must print the lines that are shown.
- A block with a file's name after its language is that file, or an excerpt of it if the project has one.
- A `text` block is not code.
- Any other block is run by a test that is marked `@runs`, or is listed in ELSEWHERE or NOT_RUN.
"""

import json
import re
import runpy
import shutil
import subprocess

import numpy as np
import onnx
import pytest
import torch
from manual import PAGES, SOURCE, blocks, prose, read
from PIL import Image
from safetensors.numpy import load_file

# A block is named by its page and some of its text.
ELSEWHERE = {
    ("docs/installing.md", "tar xf"): "test_the_archive_trains_with_its_own_libraries",
    ("docs/installing.md", "project("): "test_a_program_trains_with_the_subproject",
    ("docs/other-systems.md", "cross/aarch64.ini"): "test_the_kernels_are_neon_and_nothing_else",
    ("docs/other-systems.md", "cross/windows.ini"): "test_the_core_links_for_windows",
    ("Applications/NanoChat/README.md", "model.ini sums"): "test_nanochat_runs_every_stage",
    ("Applications/Transformer/README.md", "rev22:21"): "test_the_transformer_on_genesis",
}
NOT_RUN = {
    ("README.md", "scripts/demo"): "Builds the checkout, and runs these very tests",
    ("docs/building.md", "meson test"): "Builds the checkout, as scripts/test does",
    ("docs/other-systems.md", "scripts/setup cross"): "Installs packages, as scripts/test --full does",
    ("docs/installing.md", "scripts/package "): "Builds twice; package_test.py runs the script once",
    ("docs/installing.md", "sudo apt"): "Changes the system; package_test.py unpacks the package instead",
    ("docs/installing.md", "--prefix ~"): "Reconfigures the build; the `installed` fixture installs it",
    ("docs/node.md", "npm install"): "Reconfigures the build; node_test.py packs and installs it",
    ("docs/python.md", "git+file"): "Builds three times; wheel_test.py installs from Git, and that wheel",
    ("docs/python.md", "enable-cuda"): "Changes .venv, and builds everything again",
    ("docs/building.md", "TRESTLE_CUDA_CAPABILITY"): "Needs a GPU",
    ("docs/primitives.md", "-arch=native"): "Needs a GPU",
    ("Applications/ResNet18/README.md", "--engine cuda"): "Needs a GPU",
    ("docs/distributed.md", "#SBATCH"): "Needs a Slurm cluster",
    ("docs/performance.md", "--table training"): "A benchmark; harness_test.py runs a row",
    ("docs/tensor-speed.md", "tensor_ops.py"): "A benchmark; tensor_ops_test.py runs its smallest size",
    ("docs/primitives.md", "beside_torch.py"): "A benchmark",
}
RUN_HERE = []

NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e-?\d+)?")
# Lines whose numbers depend on the processor's rounding, or on how many cases check-engine has.
VARYING = re.compile(r"loss|accuracy|%|probability|rating|reward|bits per byte|passed|cases")


def block(page, part):
    found = [each.text for each in blocks(page) if part in each.text and each.language != "console"]
    assert len(found) == 1, f"{page} has {len(found)} blocks with {part!r}"
    return found[0]


def runs(*names):
    """Gives a test the text of these blocks, as its argument `texts`."""
    RUN_HERE.extend(names)
    return pytest.mark.parametrize("texts", [names], ids=[names[0][0]], indirect=True)


@pytest.fixture
def texts(request):
    return [block(*name) for name in request.param]


class Checkout:
    """A folder that looks like the checkout to the manual's commands, with Trestle installed."""

    def __init__(self, trestle, installed):
        self.folder, self.installed = trestle.folder, installed
        for name in "Applications", "benchmarks":
            shutil.copytree(
                SOURCE / name, self.folder / name, ignore=shutil.ignore_patterns("data", "*.onnx")
            )
        (self.folder / "build").symlink_to(trestle.path.parent)
        (self.folder / ".venv").symlink_to(SOURCE / ".venv")
        libraries = next(installed.prefix.rglob("pkgconfig")).parent
        (self.folder / "node_modules").symlink_to(libraries / "node_modules")

    def run(self, script):
        """Returns all that it printed. Models that the manual names on the hub are folders here."""
        return self.installed.shell(f"set -e; exec 2>&1; export HF_HUB_OFFLINE=1\n{script}", self.folder)

    def write_files(self, page):
        for _, file, text in blocks(page):
            if file and not (SOURCE / file).exists():
                (self.folder / file).write_text(text)

    def shorten(self, ini):
        """Has a Fashion-MNIST model train for one epoch, on the 10,000 test images."""
        text = re.sub(r"epochs = \d+", "epochs = 1", read(ini))
        (self.folder / ini).write_text(text.replace("/train-", "/t10k-"))


@pytest.fixture
def checkout(trestle, installed):
    return Checkout(trestle, installed)


def numbers(text):
    return [float(number.replace(",", "")) for number in NUMBER.findall(text)]


def is_shown_by(shown, printed):
    if NUMBER.sub("0", shown).split() != NUMBER.sub("0", printed).split():
        return False
    if not VARYING.search(shown):
        return numbers(printed) == pytest.approx(numbers(shown), rel=1e-3)
    ours, theirs = (numbers(" ".join(re.findall(r"accuracy \S+%", line))) for line in (printed, shown))
    return ours == pytest.approx(theirs, abs=1)


def test_wrong_output_is_told_from_noise():
    assert is_shown_by("loss 0.3  accuracy 88.10%", "loss 0.4 accuracy 88.90%")
    assert not is_shown_by("loss 0.3  accuracy 88.10%", "loss 0.3 accuracy 86.00%")
    assert not is_shown_by("2,970 parameters", "2,980 parameters")
    assert not is_shown_by("y = 2.00 x", "y = -2.00 x")


@pytest.mark.parametrize("page", [page for page in PAGES if "```console" in read(page)])
def test_console_blocks(page, checkout, binding):
    if page in ("docs/python.md", "docs/node.md"):
        binding(page[5:-3])
    checkout.write_files(page)
    session = "".join(each.text for each in blocks(page) if each.language == "console")
    assert session.startswith("$ ")
    for example in re.split(r"^\$ ", session, flags=re.M)[1:]:
        command, *lines = example.replace("\\\n", "").splitlines()
        output = checkout.run(command)
        for shown in lines:
            assert any(is_shown_by(shown, line) for line in output.splitlines()), f"{shown}\n\n{output}"


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_accounted_for(page):
    loose = re.findall(r"\n\n {4}(?:\$ |trestle |\.?\w+/).*|```|~~~", prose(page))
    assert not loose, "put code in a block with ``` at the margin"
    listed = [block(*name) for name in (*RUN_HERE, *ELSEWHERE, *NOT_RUN) if name[0] == page]
    assert len(listed) == len(set(listed))
    for language, file, text in blocks(page):
        if file and (SOURCE / file).exists():
            assert text in read(file), f"this is no longer in {file}"
        elif file:
            assert any(file in each.text for each in blocks(page)), f"no example uses {file}"
        elif language not in ("console", "text"):
            assert text in listed, "make it a console block, give it a test, or list it in NOT_RUN"


def test_the_lists_name_what_exists():
    assert {page for page, _ in (*RUN_HERE, *ELSEWHERE, *NOT_RUN)} <= set(PAGES)
    tests = "".join(path.read_text() for path in SOURCE.glob("test/**/*_test.py"))
    assert set(ELSEWHERE.values()) <= set(re.findall(r"^def (\w+)", tests, re.M))


FRAGMENTS = {
    "docs/cpp.md": "addWithReferenceLayers",
    "docs/data.md": "readSample",
    "docs/distributed.md": "Ranks::world",
    "docs/pruning.md": "pruneChannels",
    "docs/training.md": "setLearningRateScheduler",
    "docs/weights.md": "loadWeights",
}


@runs(*FRAGMENTS.items())
def test_fragments_of_cpp(texts, checkout, monkeypatch):
    program = read("test/docs/fragments.cpp.in")
    for page, text in zip(FRAGMENTS, texts, strict=True):
        assert f"@{page}@" in program
        program = program.replace(f"@{page}@", text)
    (checkout.folder / "fragments.cpp").write_text(program)
    checkout.write_files("docs/weights.md")
    monkeypatch.chdir(checkout.folder)
    runpy.run_path("make.py")
    output = checkout.run("c++ -std=c++20 fragments.cpp $(pkg-config --cflags --libs trestle) && ./a.out")

    loss, samples, rate = numbers(output)[:3]
    assert loss < 0.01
    assert (samples, rate) == pytest.approx((3, 0.1 / 120**0.5), rel=0.01)
    assert "2 matched" in output
    small = load_file(checkout.folder / "small.safetensors")
    assert (small["conv1:bias"].size, small["hidden:bias"].size) == (4, 2)
    assert "rnn/cell/19 " in checkout.run("trestle summary unrolled.safetensors")


@pytest.fixture
def llama(checkout):
    """A small Llama with seeded weights and 8,192 positions, in the folder `llama`, and text.txt."""
    settings = """block.repeat=1 tokens.in_dim=320 head.unit=320 tokens.out_dim=32
        block/attention.qk_norm=false block/mlp.gated=true block/mlp.hidden_activation=swish"""
    options = " ".join(f"--set {setting}" for setting in settings.split())
    checkout.run(f"""
        bible -f gen1:1-gen3:24 > text.txt
        trestle tokenize train text.txt --vocab-size 320 --output tokenizer.json
        trestle train Applications/Transformer/small.ini {options} --set tokens.input_shape=32 \
            --save llama.safetensors
        trestle convert llama.safetensors llama --set tokens.input_shape=8192""")


@runs(
    ("docs/importing.md", "trestle chat"),
    ("docs/gguf.md", "trestle chat"),
    ("docs/fine-tuning.md", "lora_rank"),
)
def test_a_model_from_the_hub(texts, checkout, llama):
    for name in "HuggingFaceTB/SmolLM2-135M-Instruct", "models/Qwen2.5-0.5B":
        shutil.copytree(checkout.folder / "llama", checkout.folder / name)
    for text in texts:
        output = checkout.run(f"echo Hello | (HOME=$PWD\n{text})")
    assert "wrote adapted.gguf" in output
    assert "block/0/mlp:" in " ".join(
        name for name in load_file(checkout.folder / "adapted.safetensors") if "lora" in name
    )


@runs(("docs/text.md", '"messages"'))
def test_a_conversation(texts, checkout):
    (checkout.folder / "chat.jsonl").write_text(texts[0] * 4)
    checkout.write_files("docs/text.md")
    output = checkout.run("""
        trestle train bigram.ini --set train_set.path=chat.jsonl --set train_set.packing=best_fit \
            --set train_set.tokenizer_path= --set train_set.validation_split= --json""")
    assert '"samples":2' in output  # Two fit in a row.


@runs(("docs/serving.md", "trestle serve"), ("docs/serving.md", "curl"), ("docs/serving.md", "OpenAI("))
def test_the_server_and_its_clients(texts, checkout, llama):
    serve, curl, client = texts
    checkout.run("mv llama.safetensors chat.safetensors")
    command = [*serve.replace("--port 8000", "--port 0").split(), "--json"]
    environment = checkout.installed.environment | {"TRESTLE_API_KEY": ""}
    with subprocess.Popen(command, cwd=checkout.folder, env=environment, stdout=subprocess.PIPE) as server:
        try:
            port = re.search(r":\d+", json.loads(server.stdout.readline())["url"])[0]
            (checkout.folder / "client.py").write_text(client.replace(":8000", port))
            assert checkout.run("no_proxy='*' .venv/bin/python client.py")
            if not shutil.which("curl"):
                pytest.skip("curl is not installed")
            output = checkout.run("no_proxy='*' " + curl.replace(":8000", port).replace("curl", "curl -s"))
            assert json.loads(output)["choices"][0]["message"]["role"] == "assistant"
        finally:
            server.kill()


@runs(("docs/onnx.md", "minilm.onnx"))
def test_an_onnx_file_as_the_model(texts, checkout):
    graphs = {
        "minilm": """(int64[n, 4] ids, int64[n, 4] mask, int64[n, 4] types) => (float[n, 4] y)
            { kept = Mul(ids, mask) all = Add(kept, types) y = Cast<to = 1>(all) }""",
        "net": "(float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 0, 0, 1}> { y = MatMul(x, w) }",
    }
    for name, graph in graphs.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {name} {graph}')
        onnx.save(model, checkout.folder / f"{name}.onnx")
    arrays = {
        "ids": [[5, 6, 7, 8]],
        "mask": [[1, 1, 0, 0]],
        "types": [[0, 1, 0, 1]],
        "x": np.eye(2),
        "y": [1, 0],
    }
    for name, values in arrays.items():
        np.save(checkout.folder / f"{name}.npy", values)
    assert "saved to tuned.safetensors" in checkout.run(texts[0])
    assert np.load(checkout.folder / "hidden.npy").ravel().tolist() == [5, 7, 0, 1]


@runs(("docs/weights.md", "features.0 = conv1"))
def test_a_file_of_renames(texts, checkout):
    layers = {
        "conv1": (
            "features.0",
            torch.nn.Conv2d(1, 1, 1),
            "type=conv2d input_shape=5:4 filters=1 kernel_size=1,1",
        ),
        "attention3": ("blocks.3.attn", torch.nn.MultiheadAttention(4, 1), "type=transformer_attention"),
        "lstm": ("lstm", torch.nn.LSTM(4, 4, 2), "type=lstm unit=4 return_sequences=true"),
        "lstm2": ("classifier", torch.nn.Linear(4, 2), "type=lstm unit=4"),
    }
    state = {
        f"{prefix}.{name}": tensor
        for prefix, module, _ in layers.values()
        for name, tensor in module.state_dict().items()
    }
    torch.save(state, checkout.folder / "theirs.pt")
    ini = " ".join(f"[{name}] {keys}" for name, (*_, keys) in layers.items())
    (checkout.folder / "ours.ini").write_text("\n".join(ini.split()))
    (checkout.folder / "renames").write_text(texts[0])
    checkout.run("trestle convert ours.ini ours.safetensors --weights theirs.pt --rename renames")
    ours = load_file(checkout.folder / "ours.safetensors")
    np.testing.assert_array_equal(ours["lstm2:weight_hh"].squeeze(), state["lstm.weight_hh_l1"].T)


@runs(("docs/pruning.md", "cnn.ini"), ("docs/quantisation.md", "cnn.ini"))
def test_shrinking_the_fashion_cnn(slow, texts, checkout):
    checkout.shorten("Applications/FashionMNIST/cnn.ini")
    checkout.run("".join(texts))
    sizes = [(checkout.folder / f"{name}.safetensors").stat().st_size for name in ("int4", "int8", "cnn")]
    assert sizes == sorted(sizes)
    assert "105,866 parameters" in checkout.run("trestle summary half.safetensors")


@runs(("docs/translation.md", "opus-mt-en-fr"), ("Applications/Translator/README.md", "english.txt"))
def test_translating_by_name(slow, texts, checkout):
    checkout.run("""
        .venv/bin/python Applications/Translator/stand_in.py numbers
        mkdir Helsinki-NLP && mv numbers/model Helsinki-NLP/opus-mt-en-fr
        printf 'one two\\nthree\\n' > english.txt""")
    checkout.run("".join(texts))
    assert len((checkout.folder / "french.txt").read_text().splitlines()) == 2


@runs(("Applications/CIFAR10/README.md", "cifar10.ini"))
def test_cifar10(slow, texts, checkout):
    checkout.run(".venv/bin/python Applications/CIFAR10/stand_in.py")
    checkout.shorten("Applications/CIFAR10/cifar10.ini")
    assert "saved to cifar10.safetensors" in checkout.run(texts[0])


@runs(("Applications/FaceEmbedding/README.md", "arcface.onnx"))
def test_comparing_faces(slow, texts, checkout):
    for name in "first", "second":
        Image.linear_gradient("L").save(checkout.folder / f"{name}.png")
    assert "cosine similarity 1.0000" in checkout.run(texts[0].replace(".py ", ".py --small "))


@runs(("Applications/FineTuneONNX/README.md", "export.py"), ("docs/onnx.md", "[body]"))
def test_fine_tuning_an_onnx_backbone(slow, texts, checkout):
    transformers = pytest.importorskip("transformers", reason="transformers needs Python 3.11")
    narrow = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic"
    )
    transformers.set_seed(0)
    transformers.ResNetForImageClassification(narrow).save_pretrained(checkout.folder / "microsoft/resnet-18")
    ini = "Applications/FineTuneONNX/resnet18.ini"
    checkout.shorten(ini)
    commands, body = texts
    assert float(re.findall(r"accuracy ([\d.]+)%", checkout.run(commands))[-1]) > 30

    (checkout.folder / ini).write_text(re.sub(r"\[body\][^[]*", body, read(ini)))
    summary = json.loads(checkout.run(f"trestle summary {ini} --json"))
    assert 0 < summary["trainable_parameters"] < summary["parameters"] - 8 * 3 * 7 * 7
