"""Runs node_test.js on the built package, and on one that is installed from a tarball."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

GPT = """block.repeat=1 tokens.input_shape=16 tokens.in_dim=259 tokens.out_dim=16 head.unit=259
    block/attention.num_heads=2"""
SAMPLING = "--max-tokens=12 --temperature=3 --top-k=9 --top-p=0.9 --repetition-penalty=1.2 --seed=4"


def run(folder, *command, status=0):
    environment = os.environ | {
        "npm_config_cache": str(folder / ".npm"),
        "npm_config_update_notifier": "false",
    }
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(params=["built", "packed"])
def project(request, trestle, binding, source):
    """A folder whose programs can require the package."""
    package, folder = binding("node"), trestle.folder
    if request.param == "built":
        (folder / "node_modules").mkdir()
        (folder / "node_modules/trestle-nn").symlink_to(package)
        return folder
    request.getfixturevalue("slow")
    tarball = run(folder, source / "scripts/npm-pack", trestle.path.parent).strip()
    (folder / "package.json").write_text("{}")
    run(folder, "npm", "install", "--offline", "--no-audit", f"./{tarball}")
    libraries = run(folder, "ldd", "node_modules/trestle-nn/trestle.node")
    assert all(str(folder) in path for path in re.findall(r"lib(?:trestle|dnnl)\S* => (\S+)", libraries))
    return folder


def test_the_package(project, trestle, train_by_command, source):
    x = np.random.default_rng(0).normal(size=(100, 6)).astype(np.float32)
    y = (x[:, 0] > 0).astype(np.int64) + (x[:, 1] > 0)
    epochs = train_by_command(x, y)
    trestle.run("predict", "m.safetensors", "--input=x.npy", "--output=p.npy")
    settings = (f"--set={setting}" for setting in GPT.split())
    trestle.run("convert", source / "Applications/Transformer/gpt2.ini", "gpt.safetensors", *settings)
    w = (torch.arange(6) / 10).requires_grad_()
    loss = (torch.tensor(x) @ w).tanh().square().mean()
    expected = {
        "x": x,
        "y": y,
        "losses": [epoch["loss"] for epoch in epochs],
        "predictions": np.load(project / "p.npy"),
        "tokens": trestle.json("generate", "gpt.safetensors", "--prompt=a", *SAMPLING.split())[0]["tokens"],
        "loss": loss,
        "gradient": torch.autograd.grad(loss, w)[0],
    }
    (project / "expected.json").write_text(json.dumps(expected, default=lambda array: array.tolist()))
    shutil.copy(source / "test/bindings/node_test.js", project)
    assert re.search(r"\bpass [1-9]", run(project, "node", "node_test.js"))


def test_the_manuals_examples_pass_typescripts_checks(slow, trestle, binding, source):
    compiler = source / ".venv/usr/share/nodejs/typescript/bin/tsc"
    if not compiler.exists():
        pytest.skip("TypeScript is not in .venv; scripts/setup full puts it there")
    (trestle.folder / "node_modules").mkdir()
    (trestle.folder / "node_modules/trestle-nn").symlink_to(binding("node"))
    files = dict(
        re.findall(r"^```js (\S+)\.mjs\n(.*?)^```", (source / "docs/node.md").read_text(), re.M | re.S)
    )
    assert files
    files["wrong"] = "import trestle from 'trestle-nn';\ntrestle.zeros([2], 'float32').exp().sum('all');\n"
    for name, text in files.items():
        (trestle.folder / f"{name}.mts").write_text(text)
    options = ["--strict", "--noEmit", "--target", "es2022", "--module", "node16"]
    report = run(trestle.folder, "node", compiler, *options, *(f"{name}.mts" for name in files), status=2)
    assert re.findall(r"^\S+(?=\(\d+,\d+\): error)", report, re.M) == ["wrong.mts"] * 2, report
