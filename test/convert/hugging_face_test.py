"""Hugging Face folders in and out, against `transformers` on tiny seeded models."""

import json
import os
import shutil
import struct

import numpy as np
import pytest
import tokenizers
import torch
from decoders import (
    CONTEXT,
    IDS,
    LLAMA3,
    SIZES,
    TEMPLATE,
    TEXT,
    TOKENS,
    greedy,
    load,
    make_tokenizer,
    our_logits,
    seeded_model,
    text_format,
    their_logits,
    transformers,
)
from safetensors.torch import load_file, save_file
from support.settings import sets

# The type, its settings, what it is stored as, and the size of a shard.
MODELS = {
    "gpt2": ("gpt2", {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": CONTEXT}, torch.float32, "1GB"),
    "llama": ("llama", SIZES | {"tie_word_embeddings": True, "rms_norm_eps": 0.01}, torch.bfloat16, "1GB"),
    "llama3": (
        "llama",
        SIZES | {"head_dim": 16, "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
        torch.float16,
        "20KB",
    ),
    "qwen2": ("qwen2", SIZES | {"rope_theta": 1e6}, torch.float32, "40KB"),
    "nanochat": ("nanochat", SIZES | {"final_logit_softcapping": 3.0}, torch.bfloat16, "1GB"),
    "nanochat2": (
        "nanochat",
        SIZES | {"attention_bias": True, "final_logit_softcapping": None},
        torch.float32,
        "1GB",
    ),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, (kind, settings, dtype, shard) in MODELS.items():
        seeded_model(kind, settings).to(dtype).save_pretrained(root / name, max_shard_size=shard)
        make_tokenizer(with_bos=name == "llama3").save_pretrained(root / name)
    assert len(list((root / "qwen2").glob("*.safetensors"))) > 1
    return root


@pytest.fixture
def copy_of(folders, tmp_path):
    return lambda name: shutil.copytree(folders / name, tmp_path / name)


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def their_greedy(model, ids, count, known):
    return model.generate(
        torch.tensor([ids]),
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=None,
        suppress_tokens=list(range(known, model.config.vocab_size)) or None,
    )[0, len(ids) :].tolist()


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_greedy_tokens_match(trestle, folders, name):
    model = load(folders / name)
    np.testing.assert_allclose(our_logits(trestle, folders / name), their_logits(model), atol=1e-4)
    tokenizer = tokenizers.Tokenizer.from_file(str(folders / name / "tokenizer.json"))
    ids = tokenizer.encode("In the word").ids
    ours = greedy(trestle, folders / name, "In the word", 32, "--ignore-end")
    assert ours["prompt_tokens"] == len(ids)
    assert ours["tokens"] == their_greedy(model, ids, 32, tokenizer.get_vocab_size())


def test_scaled_rotary_embedding_on_every_engine(trestle, folders, engine):
    ours = our_logits(trestle, folders / "llama3", "--engine", engine)
    np.testing.assert_allclose(ours, their_logits(load(folders / "llama3")), atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_round_trip_changes_nothing(trestle, folders, name):
    assert trestle.run("convert", folders / name, "own.safetensors").stderr == ""
    assert trestle.json("convert", "own.safetensors", "back") == [{"output": "back"}]
    back = trestle.folder / "back"
    np.testing.assert_array_equal(their_logits(load(back)), their_logits(load(folders / name)))
    before, after = (transformers.AutoTokenizer.from_pretrained(each) for each in (folders / name, back))
    assert (after.encode(TEXT), after.chat_template, after.eos_token_id) == (before.encode(TEXT), TEMPLATE, 2)
    trestle.run("convert", "back", "again.safetensors")
    for file in "own.safetensors", "again.safetensors":
        assert text_format(trestle.folder / file) == {
            "chat_template": TEMPLATE,
            "bos_token": "<|endoftext|>",
            "eos_token": "<|im_end|>",
            "end_tokens": [2],
            "starts_with_bos": name == "llama3",
        }


@pytest.mark.parametrize("name", ["gpt2", "qwen2", "nanochat"])
def test_a_fine_tuned_model_goes_back(trestle, folders, name):
    (trestle.folder / "text.txt").write_text(TEXT * 8)
    settings = ["train_set.type=text", "train_set.path=text.txt", "tokens.input_shape=16", "model.epochs=3"]
    options = sets(*settings, "optimizer.learning_rate=0.01")
    epochs = trestle.json("train", folders / name, *options, "--save", "tuned.safetensors")
    assert epochs[-1]["loss"] < epochs[0]["loss"] / 2
    assert text_format(trestle.folder / "tuned.safetensors")["chat_template"] == TEMPLATE
    trestle.run("convert", folders / name, "out", "--weights", "tuned.safetensors")
    ours = our_logits(trestle, "tuned.safetensors", "--set", f"tokens.input_shape={CONTEXT}")
    np.testing.assert_allclose(ours, their_logits(load(trestle.folder / "out")), atol=2e-4)


def test_a_quantised_model_writes_and_goes_back(trestle, folders):
    trestle.run("quantize", folders / "llama3", "q.safetensors", "--type=int4", "--per=16", "--seconds=0.001")
    trestle.run("convert", "q.safetensors", "back")
    back = load(trestle.folder / "back")
    np.testing.assert_allclose(our_logits(trestle, "q.safetensors"), their_logits(back), atol=1e-3)
    ours, again = (greedy(trestle, model, "The cat", 8)["tokens"] for model in ("q.safetensors", "back"))
    assert ours == again


def train(trestle, model, *settings, engine="cpu"):
    """Plain gradient descent on IDS, a step for each of three epochs."""
    np.save(trestle.folder / "x.npy", IDS[:, :-1].astype(np.float32))
    np.save(trestle.folder / "y.npy", IDS[:, 1:])
    data = ["train_set.type=npy", "train_set.path=x.npy", "train_set.labels=y.npy"]
    run = [
        f"tokens.input_shape={CONTEXT - 1}",
        "model.epochs=3",
        "optimizer.type=sgd",
        "optimizer.learning_rate=0.05",
    ]
    options = [*sets(*data, *run, *settings), "--engine", engine, "--save", "tuned.safetensors"]
    return [epoch["loss"] for epoch in trestle.json("train", model, *options)]


def descend(model, leaves, weights):
    """The same in PyTorch. `weights` gives those that depend on the leaves."""
    losses, ids = [], torch.tensor(IDS)
    for _ in range(3):
        loss = torch.func.functional_call(model, weights(), (ids,), {"labels": ids}).loss
        for leaf, gradient in zip(leaves, torch.autograd.grad(loss, leaves), strict=True):
            leaf.data -= 0.05 * gradient
        losses.append(loss.item())
    return losses


def test_accumulated_steps_of_an_imported_model_match(trestle, folders):
    model = load(folders / "llama")
    ours = train(trestle, folders / "llama", "model.batch_size=1", "model.accumulate_batches=2")
    np.testing.assert_allclose(ours, descend(model, list(model.parameters()), dict), rtol=1e-4)
    assert trestle.json("summary", folders / "llama")[0]["parameters"] == model.num_parameters()


def test_lora_trains_the_adapters_alone_and_export_merges_them(trestle, folders, engine):
    lora = ["block/attention.lora_rank=2", "block/attention.lora_alpha=3", "block/mlp.lora_rank={4|}"]
    trestle.run("convert", folders / "qwen2", "first.safetensors", *sets(*lora))
    first = load_file(trestle.folder / "first.safetensors")
    adapters = {name: value[0, 0].clone().requires_grad_() for name, value in first.items() if "lora" in name}
    model = load(folders / "qwen2")
    roles = {
        f"{block}/attention:qkv": (1.5, ["self_attn.q", "self_attn.k", "self_attn.v"]) for block in (0, 1)
    }
    roles |= {f"{block}/attention:output": (1.5, ["self_attn.o"]) for block in (0, 1)}
    roles |= {f"0/mlp:{role}": (1, [f"mlp.{role}"]) for role in ("gate", "up", "down")}

    def merged():
        weights = {}
        for role, (scale, parts) in roles.items():
            names = [f"model.layers.{role[0]}.{part}_proj.weight" for part in parts]
            bases = [model.get_parameter(name) for name in names]
            added = scale * adapters[f"block/{role}_lora_a"] @ adapters[f"block/{role}_lora_b"]
            weights |= zip(
                names, (torch.cat(bases) + added.T).split([len(each) for each in bases]), strict=True
            )
        return weights

    ours = train(trestle, folders / "qwen2", "model.batch_size=2", *lora, engine=engine)
    np.testing.assert_allclose(ours, descend(model, list(adapters.values()), merged), rtol=1e-4)
    tuned = load_file(trestle.folder / "tuned.safetensors")
    assert {name for name, value in first.items() if not value.equal(tuned[name])} == set(adapters)
    trestle.run("convert", "tuned.safetensors", "out")
    torch.testing.assert_close(
        load(trestle.folder / "out").state_dict(), model.state_dict() | merged(), atol=2e-4, rtol=0
    )


def test_a_nanochat_from_an_ini_file_is_written_if_it_normalises_the_embedding(trestle, source):
    text = (source / "Applications/NanoChat/model.ini").read_text()
    text = text.replace("type = rmsnorm", "type = rmsnorm\nepsilon = 1e-6").replace("output_std = 0\n", "")
    (trestle.folder / "bare.ini").write_text(text)
    assert "NanoChat, the nearest" in trestle.run("convert", "bare.ini", "out", status=2).stderr
    (trestle.folder / "own.ini").write_text(
        text.replace("[block]", "[first]\ntype = rmsnorm\nepsilon = 1e-6\n[block]")
    )
    scaled = sets("first.gamma_initializer=he_normal")
    assert "first:gamma is not all ones" in trestle.run("convert", "own.ini", "out", *scaled, status=2).stderr
    assert "no place for" in trestle.run("convert", "own.ini", "out.gguf", status=2).stderr
    trestle.run("convert", "own.ini", "out")
    theirs = their_logits(load(trestle.folder / "out"), IDS[:, :28])
    np.testing.assert_allclose(our_logits(trestle, "own.ini", ids=IDS[:, :28]), theirs, atol=1e-6)


def small_gpt2(source, *more):
    sizes = ["block.repeat=2", "tokens.out_dim=24", f"tokens.input_shape={CONTEXT}"]
    sizes += [f"tokens.in_dim={TOKENS}", f"head.unit={TOKENS}", *more]
    return [source / "Applications/Transformer/gpt2.ini", *sets(*sizes)]


def test_a_model_from_an_ini_file_is_written_whatever_its_names(trestle, source):
    ini, *options = small_gpt2(source, "tokens.name=words", "head.shared_from=words", "norm.name=last")
    trestle.run("convert", ini, "out", *options, "--precision", "bf16")
    ours = our_logits(trestle, ini, *options)
    np.testing.assert_allclose(ours, their_logits(load(trestle.folder / "out")), atol=1e-5)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("block/attention.window={0|4}", "[block/1/attention] does not compute what GPT-2"),
        ("block/attention.qk_norm=true", "[block/0/attention] does not compute"),
        ("block/sum2.input_layers=block,block/mlp", "[block/0/sum2] does not compute"),
        ("norm.epsilon=0.1", "[norm] does not compute"),
        ("head.soft_cap=15", "[head] does not compute"),
        ("block/mlp.hidden_activation=mish", "mish cannot be written"),
    ],
)
def test_another_architecture_is_not_written(trestle, source, setting, words):
    ini, *options = small_gpt2(source, setting)
    assert words in trestle.run("convert", ini, "out", *options, status=2).stderr
    assert not (trestle.folder / "out").exists()


def test_convert_replaces_nothing(trestle, copy_of):
    copy_of("gpt2")
    for target in "gpt2", "gpt2/model.safetensors":
        assert "already there" in trestle.run("convert", "gpt2", target, status=2).stderr
    assert "no .bin file" in trestle.run("convert", "gpt2", "x.bin", status=2).stderr


def test_an_early_gpt2_file_loads(trestle, folders, copy_of):
    """No prefix, a mask, a copy of the tied table, and a header that leaves the data unaligned."""
    path = copy_of("gpt2") / "model.safetensors"
    tensors = {name.removeprefix("transformer."): value for name, value in load_file(path).items()}
    save_file(
        tensors | {"h.0.attn.bias": torch.ones(4, 4), "lm_head.weight": tensors["wte.weight"] * 1}, path
    )
    data = path.read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    path.write_bytes(struct.pack("<Q", length + 1) + data[8 : 8 + length] + b" " + data[8 + length :])
    np.testing.assert_array_equal(our_logits(trestle, "gpt2"), our_logits(trestle, folders / "gpt2"))


def test_end_tokens_and_a_template_in_the_tokenizers_config(trestle, copy_of):
    folder = copy_of("llama")
    tokens = greedy(trestle, "llama", "word", 8, "--ignore-end")["tokens"]
    edit(folder / "generation_config.json", eos_token_id=[299, tokens[4]])
    assert greedy(trestle, "llama", "word", 8)["tokens"] == tokens[: tokens.index(tokens[4]) + 1]
    (folder / "chat_template.jinja").unlink()
    templates = [{"name": "default", "template": "plain"}, {"name": "tools", "template": "other"}]
    edit(folder / "tokenizer_config.json", chat_template=templates, bos_token={"content": "<s>"})
    trestle.run("convert", "llama", "own.safetensors")
    found = text_format(trestle.folder / "own.safetensors")
    assert (found["chat_template"], found["bos_token"]) == ("plain", "<s>")


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("llama", {"model_type": "mamba"}, 'model_type = "mamba": the supported architectures are gpt2'),
        ("llama", {"rope_scaling": {"type": "yarn"}}, 'rope_scaling.type = "yarn"'),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "rope_parameters.factor is missing"),
        ("llama", {"rope_parameters": LLAMA3 | {"low_freq_factor": 5}}, "FEW under MANY"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_act": "laplace"}, 'hidden_act = "laplace"'),
        ("llama", {"hidden_size": "24"}, 'hidden_size = "24": expected a whole number'),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers = 1000000000"),
        ("llama", {"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight, which is missing"),
        ("llama", {"num_hidden_layers": 1}, "no use for the tensor model.layers.1."),
        ("llama", {"num_key_value_heads": 3}, "must divide num_attention_heads"),
        ("llama", {"intermediate_size": 2**24}, "gate_proj.weight is [72, 24], but the configuration needs"),
        ("llama", {"vocab_size": 10}, "but vocab_size is 10"),
        ("nanochat", {"rms_norm_eps": 1e-5}, "rms_norm_eps = 1e-05: only 1e-06"),
        ("qwen2", {"tie_word_embeddings": True}, "lm_head.weight differs"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window = true"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx = true"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(trestle, copy_of, name, fields, words):
    edit(copy_of(name) / "config.json", **fields)
    assert words in trestle.run("summary", name, status=2).stderr


def test_every_file_that_is_cut_short_is_named(trestle, copy_of):
    for path in sorted(copy_of("qwen2").iterdir()):
        if path.suffix != ".jinja":
            whole = path.read_bytes()
            path.write_bytes(whole[:-4])
            assert path.name in trestle.run("summary", "qwen2", status=2).stderr
            path.write_bytes(whole)


def test_shards_stay_in_their_folder_and_agree_with_the_index(trestle, copy_of):
    index = copy_of("qwen2") / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"]
    own = shards["lm_head.weight"]
    outside = shutil.copy(index.parent / own, trestle.folder)
    for shard, words in [
        (f"../{own}", "in the same folder"),
        (outside, "in the same folder"),
        ("absent.safetensors", "has no absent.safetensors"),
    ]:
        edit(index, weight_map={name: shard if file == own else file for name, file in shards.items()})
        assert words in trestle.run("summary", "qwen2", status=2).stderr
    edit(index, weight_map={name: file for name, file in shards.items() if name != "model.norm.weight"})
    assert "model.norm.weight, which the index does not" in trestle.run("summary", "qwen2", status=2).stderr


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_one_file_is_not_taken_for_its_folder(trestle, folders, file):
    assert "folder" in trestle.run("summary", folders / "llama" / file, status=2).stderr.split(";")[-1]


def test_what_is_no_model_or_has_other_weights_is_refused(trestle, copy_of):
    assert "has no config.json" in trestle.run("summary", ".", status=2).stderr
    path = copy_of("llama") / "model.safetensors"
    changed = ["--set", "block/mlp.unit=8"]
    assert (
        "the settings ask for a weight block/0/mlp"
        in trestle.run("summary", "llama", *changed, status=2).stderr
    )
    save_file({name: value.to(torch.int8) for name, value in load_file(path).items()}, path)
    assert "is I8; only F32, F16 and BF16" in trestle.run("summary", "llama", status=2).stderr
    path.unlink()
    assert "nor has it pytorch_model.bin" in trestle.run("summary", "llama", status=2).stderr


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model(trestle, slow, name):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as problem:
        pytest.skip(f"{name} cannot be had from {os.environ.get('HF_ENDPOINT', 'the hub')}: {problem}")
    prompt = "The history of the city begins with a bridge, built in 1209"
    ids = tokenizer.encode(prompt)
    tokens = greedy(trestle, name, prompt, 64, "--ignore-end")["tokens"]
    assert tokens == their_greedy(model, ids, 64, len(tokenizer))
    row = np.array([ids + tokens])
    ours = our_logits(trestle, name, "--set", f"tokens.input_shape={row.size}", ids=row)
    theirs = their_logits(model, row)
    errors = np.abs(ours - theirs)
    print(f"{name}: prompt {errors[:, : len(ids)].max():.1e}, all logits {errors.max():.1e}")
    assert errors.max() < 1e-3
