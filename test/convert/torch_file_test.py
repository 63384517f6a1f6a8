"""pytorch_model.bin, as the weights of a Hugging Face folder."""

import collections
import io
import json
import os
import pickle
import random
import subprocess
import zipfile

import pytest
import torch
from safetensors.torch import load_file

CONFIG = {"model_type": "gpt2", "vocab_size": 11, "n_positions": 5, "n_embd": 4, "n_layer": 1, "n_head": 2}
SHAPES = {"wte": (11, 4), "wpe": (5, 4), "ln_f": (4,), "h.0.ln_1": (4,), "h.0.ln_2": (4,)}
SHAPES |= {"h.0.attn.c_attn": (4, 12), "h.0.attn.c_proj": (4, 4), "h.0.mlp.c_fc": (4, 16)}
SHAPES |= {"h.0.mlp.c_proj": (16, 4)}
LEGACY = {"_use_new_zipfile_serialization": False}


def state_dict():
    """With all the ways in which a tensor can lie in its storage."""
    torch.manual_seed(0)
    state = torch.nn.Linear(1, 1).state_dict()  # For its class and its _metadata.
    state.clear()
    for name, shape in SHAPES.items():
        state[f"{name}.weight"] = torch.randn(shape)
        if not name.startswith("w"):
            state[f"{name}.bias"] = torch.randn(shape[-1]).half()
    state["h.0.attn.c_attn.weight"] = torch.randn(12, 4).T
    state["h.0.mlp.c_fc.weight"] = torch.randn(9, 20).bfloat16()[1::2, 3:19]
    state["h.0.ln_1.weight"], state["h.0.ln_2.weight"] = torch.randn(2, 4)
    state["ln_f.weight"] = torch.randn(1).expand(4)
    state["wpe.weight"] = torch.nn.Parameter(state["wpe.weight"])
    return state


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def rezipped(data, change=lambda name, content: content, **options):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w", **options) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return file.getvalue()


def with_pickle(content):
    return rezipped(saved({}), lambda name, old: content if name.endswith("data.pkl") else old)


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "model/pytorch_model.bin"


def check_read(trestle, state):
    trestle.run("convert", "model", "copy")
    copy = load_file(trestle.folder / "copy/model.safetensors")
    assert len(copy) == len(state)
    for name, value in state.items():
        assert torch.equal(copy[f"transformer.{name}"], value.float()), name


@pytest.mark.parametrize(
    "options", [{}, LEGACY, {"pickle_protocol": 4}, LEGACY | {"pickle_protocol": 5}], ids=str
)
def test_each_layout_gives_the_same_bits(trestle, weights, options):
    state = state_dict()
    more = {"lm_head.weight": state["wte.weight"], "notes": {"rate": 0.5, "sizes": [1, 2**70, None]}}
    more["plain"] = [collections.Counter([3, 7]), {1, 2}, b"\xff", torch.Size([2]), torch.device("cpu")]
    more["h.0.attn.bias"] = torch.ones(0, 3, dtype=torch.bool)
    whole = state.copy()
    whole._metadata = state._metadata
    whole.update(more)
    weights.write_bytes(saved(whole, **options))
    check_read(trestle, state)


def test_the_wide_zip_fields_of_a_large_file(trestle, weights, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    weights.write_bytes(rezipped(saved(state_dict())))
    check_read(trestle, state_dict())


def test_shards(trestle, weights):
    state = state_dict()
    shards = {name: f"part-{number % 2}.bin" for number, name in enumerate(state)}
    for shard in set(shards.values()):
        torch.save({name: state[name] for name in state if shards[name] == shard}, weights.with_name(shard))
    weights.with_suffix(".bin.index.json").write_text(json.dumps({"weight_map": shards}))
    check_read(trestle, state)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def endless():
    items = []
    items.append(items)
    return items


def doubled(times):
    items = [1]
    for _ in range(times):
        items = [items, items]
    return items


def shortened(name, content):
    return content[:-1] if "/data/" in name else content


REFUSALS = {
    "code": (lambda: saved({"a": MakesFolder()}), "needs the Python object posix.mkdir"),
    "old code": (lambda: saved({"a": MakesFolder()}, **LEGACY), "needs the Python object posix.mkdir"),
    "module": (lambda: saved(torch.nn.Linear(1, 1)), "torch.nn.modules.linear.Linear"),
    "empty": (lambda: b"", "not a file that torch.save wrote"),
    "plain pickle": (lambda: pickle.dumps({}), "not a file that torch.save wrote"),
    "pointer": (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut": (lambda: saved(state_dict())[:-200], "cut short"),
    "old cut": (lambda: saved(state_dict(), **LEGACY)[:-1], "cut short"),
    "short storage": (lambda: rezipped(saved(state_dict()), shortened), "storage is missing, or too small"),
    "compressed": (lambda: rezipped(saved({}), compression=zipfile.ZIP_DEFLATED), "compressed"),
    "cycle": (lambda: saved(endless()), "past the limits"),
    "doubling": (lambda: saved(doubled(30)), "past the limits"),
    "long": (lambda: with_pickle(b"(" * 5_000_000), "past the limit of"),
    "expanded": (lambda: saved({"a": torch.ones(1).expand(2**40)}), "the tensor a: it repeats elements"),
    "same name": (
        lambda: saved({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}),
        "two tensors have the name",
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(trestle, weights, case):
    content, words = REFUSALS[case]
    weights.write_bytes(content())
    message = trestle.run("summary", "model", status=2).stderr
    assert words in message
    assert "pytorch_model.bin" in message
    assert not (trestle.folder / "made").exists()


@pytest.mark.parametrize("options", [{}, LEGACY], ids=str)
def test_damage_never_crashes(trestle, weights, options):
    good, draw, statuses = saved(state_dict(), **options), random.Random(0), set()
    for _ in range(40):
        data = bytearray(good)
        for _ in range(3):
            data[draw.randrange(len(data))] = draw.choice([0, 255, draw.randrange(256)])
        weights.write_bytes(data)
        statuses.add(
            subprocess.run([trestle.path, "summary", weights.parent], capture_output=True).returncode
        )
    assert statuses - {0} == {2}
