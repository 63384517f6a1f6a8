"""GGUF in and out, against the `gguf` package, `transformers`, and llama.cpp if its programs are on PATH."""

import json
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from decoders import (
    CONTEXT,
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
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file
from support.settings import sets

WIDE = SIZES | {"hidden_size": 256, "intermediate_size": 96}
MODELS = {
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": CONTEXT}),
    "llama": ("llama", WIDE | {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        WIDE | {"head_dim": 32, "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    ),
    "qwen2": ("qwen2", WIDE | {"rope_theta": 1e6, "intermediate_size": 256}),
}
# Where each type's block has f16 numbers.
HALVES = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q8_0": [0], "Q4_K": [0, 2], "Q6_K": [208]}
TYPES = ["F32", "F16", "BF16", *HALVES]


class Contents:
    """A model as GGUF's own converter would write it, which a test may change first."""

    def __init__(self, model, tokenizer):
        config = model.config
        self.architecture = kind = config.model_type
        sizes = {
            "context_length": CONTEXT,
            "block_count": 2,
            "embedding_length": config.hidden_size,
            "feed_forward_length": getattr(config, "intermediate_size", 4 * config.hidden_size),
            "attention.head_count": config.num_attention_heads,
        }
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], 2)
        self.tensors = {
            names.get_name(name, (".weight", ".bias")): value.detach().numpy()
            for name, value in model.named_parameters()
        }
        if kind == "gpt2":
            sizes["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
            self.tensors |= {name: value.T.copy() for name, value in self.tensors.items() if "blk" in name}
        else:
            head, base = model.model.layers[0].self_attn.head_dim, config.rope_parameters["rope_theta"]
            sizes |= {
                "attention.head_count_kv": 2,
                "attention.key_length": head,
                "attention.value_length": head,
            }
            sizes |= {"attention.layer_norm_rms_epsilon": config.rms_norm_eps, "rope.freq_base": base}
            for name, value in self.tensors.items():
                if kind == "llama" and ("attn_q" in name or "attn_k" in name):
                    self.tensors[name] = (
                        value.reshape(-1, 2, head // 2, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)
                    )
            if config.rope_parameters["rope_type"] == "llama3":
                paces = base ** -(np.arange(0, head, 2) / head)
                self.tensors["rope_freqs.weight"] = np.float32(
                    paces / model.model.rotary_emb.inv_freq.numpy()
                )
        self.keys = {f"{kind}.{key}": value for key, value in sizes.items()}
        spec = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        tokens = sorted(spec["vocab"], key=spec["vocab"].get)
        text = {
            "model": "gpt2",
            "pre": "gpt-2",
            "tokens": tokens + [f"[PAD{number}]" for number in range(len(tokens), TOKENS)],
            "token_type": [3] * 3 + [1] * (len(tokens) - 3) + [5] * (TOKENS - len(tokens)),
            "merges": [" ".join(merge) for merge in spec["merges"]],
            "bos_token_id": 0,
            "eos_token_id": 2,
            "add_bos_token": tokenizer.encode("") == [0],
        }
        self.keys |= {f"tokenizer.ggml.{key}": value for key, value in text.items()}
        self.keys["tokenizer.chat_template"] = TEMPLATE

    def write(self, path, changes=(), tensors=()):
        """A key or a tensor that becomes None is left out. A tensor may be a pair of bytes and a type."""
        keys = self.keys | dict(changes)
        writer = gguf.GGUFWriter(path, keys.pop("general.architecture", self.architecture))
        for key, value in keys.items():
            if value is not None:
                kind = gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if kind.name == "INT32" else kind)
        for name, value in (self.tensors | dict(tensors)).items():
            if isinstance(value, tuple):
                writer.add_tensor(name, value[0], raw_dtype=value[1])
            elif value is not None:
                writer.add_tensor(name, value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf")


@pytest.fixture(scope="module")
def models(root):
    """Each is also in `root`, as a folder NAME and as NAME.gguf."""
    contents = {}
    for name, (kind, settings) in MODELS.items():
        model, tokenizer = seeded_model(kind, settings, 0.1), make_tokenizer(with_bos=name == "llama3")
        # So that only text comes, with no NUL, which llama.cpp does not print.
        model.lm_head.weight.data[[0, 1, 2, tokenizer.encode("\0")[-1], *range(len(tokenizer), TOKENS)]] = 0
        for part in model, tokenizer:
            part.save_pretrained(root / name)
        contents[name] = Contents(model, tokenizer)
        contents[name].write(root / f"{name}.gguf")
    return contents


@pytest.fixture
def llama_cpp(trestle):
    if not all(shutil.which(f"llama-{name}") for name in ("simple", "quantize", "tokenize")):
        pytest.skip("llama.cpp's programs are not on PATH")

    def run(name, *arguments):
        result = subprocess.run(
            [f"llama-{name}", *map(str, arguments)],
            cwd=trestle.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        assert result.returncode == 0, result.stderr[-2000:]
        return result.stdout

    return run


def tensors_in(path):
    return {each.name: (np.array(each.data), each.tensor_type) for each in gguf.GGUFReader(path).tensors}


def values_in(path):
    return {name: gguf.dequantize(*tensor) for name, tensor in tensors_in(path).items()}


def any_blocks(name, shape, seed=0):
    """Every bit is random, but no number is infinite."""
    size, width = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = np.random.default_rng(seed).integers(0, 256, (shape[0] * shape[1] // size, width), np.uint8)
    blocks[:, [at + 1 for at in HALVES.get(name, [width - 2])]] &= 0xBF
    if name == "BF16" or name == "F32":
        blocks[:, -1] |= 1  # Nor subnormal in f32, which an engine may flush.
    return blocks.reshape(shape[0], -1), Type[name]


@pytest.mark.parametrize("name", MODELS)
def test_a_file_from_elsewhere_gives_the_logits_and_text_of_its_source(trestle, root, models, name):
    path = root / f"{name}.gguf"
    np.testing.assert_allclose(our_logits(trestle, path), their_logits(load(root / name)), atol=2e-4)
    ours, source = (greedy(trestle, each, TEXT[:30], 8) for each in (path, root / name))
    assert (ours["prompt_tokens"], ours["tokens"]) == (source["prompt_tokens"], source["tokens"])

    trestle.run("convert", path, "own.safetensors")
    trestle.run("convert", root / name, "source.safetensors")
    assert text_format(trestle.folder / "own.safetensors") == text_format(
        trestle.folder / "source.safetensors"
    )
    trestle.run("convert", "own.safetensors", "back")
    back = load(trestle.folder / "back")
    torch.testing.assert_close(back.state_dict(), load(root / name).state_dict(), atol=0, rtol=0)
    np.testing.assert_allclose(their_logits(back), their_logits(load(root / name)), atol=1e-4)
    before, after = (
        transformers.AutoTokenizer.from_pretrained(each) for each in (root / name, trestle.folder / "back")
    )
    assert after.encode(TEXT) == before.encode(TEXT)


@pytest.mark.parametrize("name", MODELS)
def test_a_written_file_has_what_ggufs_converter_gives(trestle, root, models, name):
    trestle.run("convert", root / name, "own.gguf")
    ours = values_in(trestle.folder / "own.gguf")
    assert ours.keys() == models[name].tensors.keys()
    for key, value in models[name].tensors.items():
        np.testing.assert_allclose(ours[key], value, rtol=1e-6 if "rope" in key else 0, err_msg=key)
    fields = gguf.GGUFReader(trestle.folder / "own.gguf").fields
    for key, value in models[name].keys.items():
        assert fields[key].contents() == (np.float32(value) if isinstance(value, float) else value), key


@pytest.mark.parametrize("name", TYPES)
def test_a_type_is_read_bit_for_bit(trestle, models, engine, name):
    table = any_blocks(name, (TOKENS, 256))
    models["qwen2"].write(trestle.folder / "x.gguf", tensors={"token_embd.weight": table})
    ids = np.arange(7 * CONTEXT).reshape(7, -1) % TOKENS
    np.save(trestle.folder / "ids.npy", np.float32(ids))
    # The first layer's vectors become an output too.
    probe = sets("loss.type=activation", "loss.activation=none", "loss.input_layers=tokens")
    outputs = ["--output", "scores.npy", "--output", "rows.npy"]
    trestle.run("predict", "x.gguf", "--input", "ids.npy", *outputs, *probe, "--engine", engine)
    rows = np.load(trestle.folder / "rows.npy").reshape(*ids.shape, -1)
    np.testing.assert_array_equal(rows.view(np.uint32), gguf.dequantize(*table)[ids].view(np.uint32))


def test_pieces_of_any_types_keep_their_bytes_and_values(trestle, models):
    matrices = [name for name, value in models["llama3"].tensors.items() if value.shape[1:] == (256,)]
    mixed = {
        name: any_blocks(TYPES[number % len(TYPES)], models["llama3"].tensors[name].shape, number)
        for number, name in enumerate(matrices)
    }
    path = models["llama3"].write(trestle.folder / "x.gguf", tensors=mixed | {"rope_freqs.weight": None})
    trestle.run("convert", path, "same.gguf")
    np.testing.assert_equal(tensors_in(trestle.folder / "same.gguf"), tensors_in(path))
    trestle.run("convert", path, "wide.gguf", "--type", "f32")
    np.testing.assert_equal(values_in(trestle.folder / "wide.gguf"), values_in(path))


@pytest.mark.parametrize(
    ("name", "narrow", "head", "error"),
    [
        ("F16", "F16", "F16", 3e-4),
        ("BF16", "BF16", "BF16", 2e-3),
        ("Q8_0", "Q8_0", "Q8_0", 0.006),
        ("Q6_K", "Q8_0", "Q6_K", 0.018),
        ("Q5_0", "Q5_0", "Q6_K", 0.045),
        ("Q4_K", "Q5_0", "Q6_K", 0.073),
        ("Q4_1", "Q4_1", "Q6_K", 0.080),
        ("Q4_0", "Q4_0", "Q6_K", 0.090),
    ],
)
def test_a_type_is_written(trestle, root, models, name, narrow, head, error):
    (result,) = trestle.json("convert", root / "llama", "x.gguf", "--type", name)
    tensors, source = tensors_in(trestle.folder / "x.gguf"), models["llama"].tensors
    kinds = [kind.name for _, kind in tensors.values()]
    assert result["tensors"] == {kind: kinds.count(kind) for kind in kinds}
    for key, (data, kind) in tensors.items():
        expected = head if "embd" in key else narrow if "down" in key else "F32" if "norm" in key else name
        assert kind.name == expected, key
        assert np.linalg.norm(gguf.dequantize(data, kind) - source[key]) < error * np.linalg.norm(
            source[key]
        ), key
        if not kind.name.endswith("_K"):
            assert data.tobytes() == gguf.quantize(source[key], kind).tobytes(), key


@pytest.mark.parametrize("name", HALVES)
def test_odd_blocks_are_quantised_and_what_cannot_be_is_refused(trestle, models, name):
    key, noise = "blk.0.attn_q.weight", models["llama"].tensors["blk.0.attn_q.weight"]
    odd = noise.copy()
    odd[:8] = [
        0 * odd[0],
        0 * odd[0] + 1,
        0 * odd[0] - 3,
        odd[0] + 5,
        odd[0] - 5,
        np.eye(256)[7],
        odd[0] * 1e5,
        odd[0] * 1e-38,
    ]
    models["llama"].write(trestle.folder / "odd.gguf", tensors={key: odd})
    trestle.run("convert", "odd.gguf", "out.gguf", "--type", name)
    errors = np.abs(values_in(trestle.folder / "out.gguf")[key] - odd).max(1)
    assert (errors <= 0.13 * np.abs(odd).max(1) + 1e-37).all()
    odd[9, 9] = np.nan
    models["llama"].write(trestle.folder / "odd.gguf", tensors={key: odd})
    assert (
        f"{key}: it has the value nan"
        in trestle.run("convert", "odd.gguf", "no.gguf", "--type", name, status=2).stderr
    )
    assert not (trestle.folder / "no.gguf").exists()


def test_rows_that_fill_no_block_become_f16_and_a_bad_type_is_refused(trestle, source):
    sizes = sets(
        "block.repeat=1", "tokens.out_dim=24", "tokens.in_dim=9", "head.unit=9", "tokens.input_shape=8"
    )
    command = ["convert", source / "Applications/Transformer/gpt2.ini", *sizes]
    assert trestle.json(*command, "x.gguf", "--type", "Q4_0")[0]["tensors"] == {
        "F16": 4,
        "F32": 11,
        "Q4_0": 1,
    }
    assert "has no tokenizer" in trestle.run("summary", "x.gguf").stderr
    for arguments, words in [
        (["x.gguf"], "already there"),
        (["y.gguf", "--type", "Q2_K"], "'Q2_K' is not a supported type; those are F32"),
        (["y", "--weights", "x.gguf"], "give it as MODEL"),
        (["y", "--type", "F16"], "only for a .gguf file"),
        (["y.gguf", *sets("block/mlp.hidden_activation=relu")], "[block/0/mlp] does not compute"),
    ]:
        assert words in trestle.run(*command, *arguments, status=2).stderr
    assert "and then convert it" in trestle.run("train", "x.gguf", "--save", "y.gguf", status=2).stderr


def test_a_quantised_model_runs_and_takes_adapters_without_being_widened(trestle, root, models, engine):
    trestle.run("convert", root / "llama", "q.gguf", "--type", "Q4_K")
    trestle.run("convert", "q.gguf", "wide")
    theirs = their_logits(load(trestle.folder / "wide"))
    # A kernel may round the activations to 8 bits.
    assert np.linalg.norm(our_logits(trestle, "q.gguf", "--engine", engine) - theirs) < 0.06 * np.linalg.norm(
        theirs
    )

    (trestle.folder / "text.txt").write_text(TEXT)
    lora = sets("block/attention.lora_rank=4", "tokens.input_shape=16", "model.batch_size=4")
    data = sets(
        "train_set.type=text", "train_set.path=text.txt", "model.epochs=3", "optimizer.learning_rate=0.003"
    )
    epochs = trestle.json("train", "q.gguf", *lora, *data, "--engine", engine, "--save", "tuned.safetensors")
    assert epochs[-1]["loss"] < 0.8 * epochs[0]["loss"]
    (summary,) = trestle.json("summary", "q.gguf", *lora, *sets("tokens.input_shape=2", "model.batch_size=1"))
    assert summary["memory_bytes"] < 3 * summary["parameters"]
    trestle.run("convert", "tuned.safetensors", "tuned.gguf", *sets(f"tokens.input_shape={CONTEXT}"))
    tuned = our_logits(trestle, "tuned.safetensors", *sets(f"tokens.input_shape={CONTEXT}"))
    np.testing.assert_allclose(our_logits(trestle, "tuned.gguf"), tuned, atol=1e-3)


@pytest.mark.parametrize("factors", [[1] * 16, [4] * 16, [1] * 9 + [8] * 7, [1] * 9 + [3] + [8] * 6])
def test_rotary_factors_with_a_short_ramp_come_back(trestle, models, factors):
    models["llama3"].write(trestle.folder / "x.gguf", tensors={"rope_freqs.weight": np.float32(factors)})
    trestle.run("convert", "x.gguf", "y.gguf")
    np.testing.assert_allclose(
        values_in(trestle.folder / "y.gguf").get("rope_freqs.weight", 1), factors, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"general.architecture": "mamba"}, 'architecture = "mamba": the supported architectures are gpt2'),
        ({"split.count": 2}, "split.count = 2: a model in several files"),
        ({"general.alignment": 12}, "general.alignment = 12"),
        ({"llama.expert_count": 8}, "llama.expert_count = 8"),
        ({"llama.rope.scaling.type": "yarn"}, 'llama.rope.scaling.type = "yarn"'),
        ({"llama.rope.scaling.factor": 4.0}, "llama.rope.scaling.factor = 4"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count = 8"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.block_count": 10**9}, "llama.block_count = 1000000000"),
        ({"llama.block_count": 3}, "blk.2.attn_norm.weight, which is missing"),
        ({"llama.block_count": 1}, "no use for the tensor blk.1."),
        ({"llama.attention.head_count": [4, 4]}, "llama.attention.head_count: expected a whole number"),
        ({"llama.feed_forward_length": 2**24}, "ffn_gate.weight is [96, 256], but the configuration needs"),
        ({"tokenizer.ggml.model": "llama"}, 'tokenizer.ggml.model = "llama": only gpt2'),
        ({"tokenizer.ggml.pre": "tekken"}, 'tokenizer.ggml.pre = "tekken": the supported'),
        ({"tokenizer.ggml.pre": None}, "tokenizer.ggml.pre is missing"),
        ({"tokenizer.ggml.eos_token_id": TOKENS}, "eos_token_id = 300"),
        ({"tokenizer.ggml.token_type": [1]}, "expected a list of 300"),
        ({"tokenizer.ggml.tokens": ["a"] * TOKENS}, "token 1 is empty, or the same"),
        ({"tokenizer.ggml.tokens": [b"\xff"] * TOKENS}, "entry 0 is not UTF-8"),
        ({"tokenizer.ggml.merges": ["q zz"]}, "merge 1 needs 'zz'"),
        (
            {"output.weight": (np.zeros((TOKENS, 176), np.uint8), Type.Q5_K)},
            "output.weight is Q5_K; the supported",
        ),
        (
            {"output_norm.weight": (np.zeros(272, np.uint8), Type.Q8_0)},
            "output_norm.weight is Q8_0; only F32",
        ),
        ({"rope_freqs.weight": np.float32([2, 1] * 16)}, "rope_freqs.weight is not Llama 3's"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(trestle, models, changes, words):
    is_tensor = next(iter(changes)).endswith(".weight")
    models["llama"].write(trestle.folder / "x.gguf", *([{}, changes] if is_tensor else [changes]))
    message = trestle.run("summary", "x.gguf", status=2).stderr
    assert "x.gguf: " in message and words in message


@pytest.mark.parametrize("kind", [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED])
def test_typed_text_cannot_start_or_end_a_turn(trestle, models, kind):
    key = "tokenizer.ggml.token_type"
    models["llama"].write(
        trestle.folder / "x.gguf", {key: [3, int(kind), int(kind), *models["llama"].keys[key][3:]]}
    )
    counts = [
        greedy(trestle, "x.gguf", text, 1)["prompt_tokens"] for text in ("<|im_start|>", "<|im_end|>", "")
    ]
    assert min(counts[:2]) > 4 and counts[2] == 1


def test_a_damaged_file_is_refused(trestle, root, models):
    whole, reader = (root / "gpt2.gguf").read_bytes(), gguf.GGUFReader(root / "gpt2.gguf")
    entry = reader.tensors[1].field
    offset = entry.offset + sum(part.nbytes for part in entry.parts) - 8

    def changed(at, form, value):
        return whole[:at] + struct.pack(form, value) + whole[at + struct.calcsize(form) :]

    def opens(data):
        (trestle.folder / "x.gguf").write_bytes(data)
        return subprocess.run(
            [trestle.path, "summary", trestle.folder / "x.gguf"], capture_output=True, timeout=60
        )

    assert opens(changed(4, "<I", 2)).returncode == 0
    for data, words in [
        (b"", b"not a GGUF file"),
        (changed(4, "<I", 1), b"version 1"),
        (changed(4, ">I", 3), b"big-endian"),
        (changed(8, "<Q", 2**60), b"the limit is"),
        (changed(24, "<Q", 2**64 - 1), b"cut short"),
        (changed(offset, "<Q", 0), b"overlaps another"),
        (changed(offset, "<Q", 2**64 - 32), b"goes past its end"),
        (changed(offset - 12, "<Q", 2**62), b"cannot have an axis"),
        (whole[:1000], b"cut short"),
        (whole[:-1], b"cut short"),
    ]:
        result = opens(data)
        assert result.returncode == 2 and words in result.stderr, result.stderr
    random = np.random.default_rng(0)
    for at in [*random.integers(0, 500, 30), *random.integers(entry.offset, reader.data_offset, 30)]:
        assert opens(changed(at, "B", random.integers(256))).returncode in (0, 2), at


def their_text(llama_cpp, path, prompt, count):
    """Greedy, after the prompt. llama-completion can exit before it has printed everything."""
    text = llama_cpp("simple", "-m", path, "-n", count, prompt).decode(errors="replace")
    return text.split(prompt, 1)[1].removesuffix("\n")


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_writes_the_same_text_from_our_file(trestle, root, models, llama_cpp, name):
    trestle.run("convert", root / name, "x.gguf")
    ours = greedy(trestle, "x.gguf", "In the word", 24)["text"]
    assert their_text(llama_cpp, "x.gguf", "In the word", 24) == ours


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_llama_quantize_is_no_more_exact_and_its_files_are_read(trestle, root, models, llama_cpp, name):
    llama_cpp("quantize", "--pure", root / "qwen2.gguf", "theirs.gguf", name, 1)
    trestle.run("convert", root / "qwen2.gguf", "ours.gguf", "--type", name)
    ours, theirs = (values_in(trestle.folder / f"{each}.gguf") for each in ("ours", "theirs"))
    key = "blk.0.attn_q.weight"
    errors = [np.linalg.norm(each[key] - models["qwen2"].tensors[key]) for each in (ours, theirs)]
    assert errors[0] < 1.01 * errors[1]
    assert their_text(llama_cpp, "ours.gguf", "In the word", 4)
    trestle.run("convert", "theirs.gguf", "back.safetensors")
    np.testing.assert_array_equal(
        load_file(trestle.folder / "back.safetensors")["block/1/mlp:up_weight"][0, 0].T,
        theirs["blk.1.ffn_up.weight"],
    )


def test_llama_cpp_splits_text_as_each_pre_tokenizer_does(trestle, source, llama_cpp):
    text = (source / "docs/importing.md").read_text() + "I'M  sure   it's 1234567 naïve 日本語 🙂\n\n\tok?!\n"
    (trestle.folder / "text.txt").write_text(text)
    # Merges that cross the ends of words show any difference in where those are.
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trained.train_from_iterator(
        [text[-60:]] * 20 + text.splitlines(True), 1000, show_progress=False, special_tokens=["<s>"]
    )
    spec = json.loads(trained.to_str())["model"]
    keys = {"tokens": sorted(spec["vocab"], key=spec["vocab"].get), "token_type": [3] + [1] * 999}
    keys |= {"merges": [" ".join(merge) for merge in spec["merges"]], "add_bos_token": False}
    contents = Contents(seeded_model("llama", SIZES | {"tie_word_embeddings": True}), make_tokenizer(False))
    table = {"token_embd.weight": np.zeros((1000, SIZES["hidden_size"]), np.float32)}
    names = (
        "gpt-2 olmo smollm starcoder refact qwen2 deepseek-r1-qwen llama-bpe llama3 llama-v3 smaug-bpe dbrx"
    )
    for name in names.split():
        changes = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"pre": name}).items()}
        contents.write(trestle.folder / f"{name}.gguf", changes, table)
        trestle.run("convert", f"{name}.gguf", f"{name}.safetensors")
        trestle.run("convert", f"{name}.safetensors", f"{name}-back.gguf")
        ours = trestle.run("tokenize", "encode", f"{name}.safetensors", "text.txt").stdout.split()
        for path in f"{name}.gguf", f"{name}-back.gguf":
            theirs = llama_cpp(
                "tokenize", "-m", path, "-f", "text.txt", "--ids", "--no-escape", "--log-disable"
            )
            assert list(map(int, ours)) == json.loads(theirs), path


def test_a_model_given_as_a_tokenizer_is_told_the_way(trestle):
    (trestle.folder / "text.txt").write_text("abc")
    assert "trestle convert" in trestle.run("tokenize", "encode", "x.gguf", "text.txt", status=2).stderr


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_llama_cpp_runs_a_real_model_that_we_wrote(trestle, slow, llama_cpp, name):
    result = subprocess.run(
        [trestle.path, "convert", name, trestle.folder / "x.gguf", "--type", "F32"],
        capture_output=True,
        text=True,
    )
    if "cache" in result.stderr and result.returncode != 0:
        pytest.skip(result.stderr)
    prompt = "The history of the city begins with a bridge, built in 1209"
    text = greedy(trestle, name, prompt, 64)["text"]
    assert (
        their_text(llama_cpp, "x.gguf", prompt, 64) == text == greedy(trestle, "x.gguf", prompt, 64)["text"]
    )
