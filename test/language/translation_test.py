"""Marian models against `transformers`, small and seeded. Only the tests of text need SentencePiece."""

import copy
import functools
import json
import os
import pty
import runpy
import shutil
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

transformers = pytest.importorskip("transformers", reason="transformers needs Python 3.11")

TOKENS, POSITIONS = 90, 80
SIZES = {"d_model": 24, "max_position_embeddings": POSITIONS, "vocab_size": TOKENS}
SIZES |= {"encoder_layers": 1, "encoder_attention_heads": 3, "encoder_ffn_dim": 40}
SIZES |= {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
PAD = TOKENS - 1
MODELS = {
    "shared": {"activation_function": "swish", "scale_embedding": True},
    "apart": {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 97, "d_model": 18},
}
OPUS = {"num_beams": 4, "bad_words_ids": [[PAD]], "max_length": 20, "renormalize_logits": True}
SEARCHES = {
    "opus": OPUS,
    "greedy": {"max_length": 12, "bad_words_ids": [[PAD], [0]]},
    "unforced": OPUS | {"forced_eos_token_id": None, "max_new_tokens": 5, "early_stopping": True},
    "short": OPUS | {"num_beams": 3, "length_penalty": -0.5, "renormalize_logits": False},
    # Past the first size of the cache and of a beam's list of pages.
    "long": OPUS
    | {"num_beams": 2, "length_penalty": 3.0, "early_stopping": "never", "max_length": POSITIONS},
}


@functools.cache
def half_trained(name):
    """To copy its source. With random weights a model would repeat one token, and never end a text."""
    torch.manual_seed(2)
    settings = SIZES | {"pad_token_id": PAD, "decoder_start_token_id": PAD, "dropout": 0.0} | MODELS[name]
    model = transformers.MarianMTModel(transformers.MarianConfig(**settings, init_std=0.1)).eval()
    optimizer, rows = torch.optim.Adam(model.parameters(), 0.01), sources(16 * 80, 12)
    for start in range(0, len(rows), 16):
        ids = padded(rows[start : start + 16], 12)
        model(ids, attention_mask=ids != PAD, labels=ids.where(ids != PAD, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.final_logits_bias.normal_(std=0.3)
    model.final_logits_bias[0, PAD] = 6  # So that its ban matters.
    model.generation_config.update(**OPUS)
    return model


def seeded(name):
    return copy.deepcopy(half_trained(name))


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The models are too small for more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def sources(count, longest=40):
    draw = np.random.default_rng(0)
    return [[*draw.integers(1, 9, draw.integers(1, longest)).tolist(), 0] for _ in range(count)]


def padded(rows, length, fill=PAD):
    return torch.tensor([row + [fill] * (length - len(row)) for row in rows])


def their_tokens(model, rows):
    ids = padded(rows, max(map(len, rows)))
    result = model.generate(ids, attention_mask=ids != PAD)[:, 1:].tolist()
    return [row[: row.index(0) + 1] if 0 in row else row for row in result]


def our_tokens(trestle, model, rows, *settings):
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
    command = [trestle.path.parent / "test/language/translate_ids", model, "6", *settings]
    result = subprocess.run(command, input=text, cwd=trestle.folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [list(map(int, line.split())) for line in result.stdout.splitlines()]


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def load(folder):
    model, report = transformers.MarianMTModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.fixture
def folder(tmp_path):
    seeded("shared").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def write_batch(trestle):
    """Returns the arguments of `transformers` for it, and ours."""
    source, labels = padded(sources(5, 12), 12), padded(sources(5, 9)[::-1], 9, -100)
    target = torch.cat([torch.full((5, 1), PAD), labels[:, :-1].where(labels[:, :-1] >= 0, PAD)], 1)
    for name, ids in ("source", source), ("target", target), ("labels", labels):
        np.save(trestle.folder / f"{name}.npy", ids.numpy().astype(np.int32))
    return {"input_ids": source, "attention_mask": source != PAD, "labels": labels}, [
        "--set=source.input_shape=12",
        "--set=target.input_shape=9",
    ]


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_match(trestle, engine, name):
    model = seeded(name)
    model.save_pretrained(trestle.folder / "model")
    batch, shapes = write_batch(trestle)
    inputs = ["--input", "source.npy", "--input", "target.npy"]
    trestle.run("predict", "model", *inputs, "--output", "out.npy", "--engine", engine, *shapes)
    expected = model(**batch).logits.log_softmax(-1).detach()
    np.testing.assert_allclose(np.log(np.load(trestle.folder / "out.npy")[:, 0]), expected, atol=2e-4)


def test_beam_search_gives_the_same_tokens(trestle, engine, folder):
    # Other engines compile kernels for each size of batch.
    rows = sources(20, 20) if engine in ("cpu", "reference") else sources(4, 14)
    expected = their_tokens(load(folder), rows)
    assert len(set(map(len, expected))) > 1
    assert our_tokens(trestle, "model", rows, f"model.engine={engine}") == expected


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", MODELS)
def test_each_search_setting_is_followed(trestle, name, search):
    model = seeded(name)
    model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    model.generation_config.update(**SEARCHES[search])
    model.save_pretrained(trestle.folder / "model")
    rows = sources(7, 15) if search == "long" else sources(14, 15) + sources(4, POSITIONS)
    expected = their_tokens(model, rows)
    assert search != "long" or max(map(len, expected)) > 64
    assert our_tokens(trestle, "model", rows) == expected
    trestle.run("convert", "model", "copy")
    written = load(trestle.folder / "copy")
    assert their_tokens(written, rows[:3]) == expected[:3]
    torch.testing.assert_close(written.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_an_old_folder(trestle, folder):
    """Its search settings are in config.json, and its weights, with every copy, in PyTorch's old layout."""
    model = load(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    for name in "model.safetensors", "generation_config.json":
        (folder / name).unlink()
    edit(folder / "config.json", **OPUS, normalize_before=False, static_position_embeddings=True)
    assert our_tokens(trestle, "model", sources(5)) == their_tokens(model, sources(5))


def test_a_step_of_fine_tuning_matches(trestle, engine, folder):
    batch, shapes = write_batch(trestle)
    settings = ["train_set.type=npy", "train_set.path=source.npy,target.npy", "train_set.labels=labels.npy"]
    settings += ["optimizer.type=sgd", "optimizer.learning_rate=0.1", "model.batch_size=5"]
    options = [*shapes, *(f"--set={setting}" for setting in settings), "--engine", engine]
    (epoch,) = trestle.json("train", "model", *options, "--save", "tuned.safetensors")
    trestle.run("convert", "tuned.safetensors", "tuned")

    model = load(folder)
    # `transformers` trains neither the head's bias nor the start token's vector as an input.
    model.final_logits_bias.requires_grad_()
    model.model.decoder.embed_tokens.padding_idx = None
    loss = model(**batch).loss
    loss.backward()
    assert epoch["loss"] == pytest.approx(loss.item(), rel=1e-4)
    tuned = load(trestle.folder / "tuned").state_dict()
    for name, weight in [*model.named_parameters(), ("final_logits_bias", model.final_logits_bias)]:
        if "embed_positions" not in name:
            np.testing.assert_allclose(
                tuned[name], (weight - 0.1 * weight.grad).detach(), atol=1e-4, err_msg=name
            )


@pytest.mark.parametrize("with_head", [False, True])
def test_lora_trains_the_adapters_alone_unless_a_layer_says_so(trestle, folder, with_head):
    batch, shapes = write_batch(trestle)
    lora = ["--set=decoder/cross.lora_rank=2", *["--set=head.trainable=true"] * with_head]
    trestle.run("convert", "model", "first.safetensors", *lora)
    settings = ["train_set.type=npy", "train_set.path=source.npy,target.npy", "train_set.labels=labels.npy"]
    settings += ["optimizer.learning_rate=0.01", "model.batch_size=2"]
    options = [*shapes, *lora, *(f"--set={setting}" for setting in settings)]
    trestle.run("train", "model", *options, "--save", "tuned.safetensors")
    first, tuned = (load_file(trestle.folder / f"{name}.safetensors") for name in ("first", "tuned"))
    changed = {name for name, value in first.items() if not value.equal(tuned[name])}
    head = {"source_tokens:embedding", "source_tokens:bias"} if with_head else set()
    assert changed == {name for name in first if "lora" in name} | head

    trestle.run("convert", "tuned.safetensors", "tuned")
    sets = [f"--set={setting.replace('train_', 'test_')}" for setting in settings[:3]]
    (result,) = trestle.json("eval", "tuned.safetensors", *sets)
    assert result["loss"] == pytest.approx(load(trestle.folder / "tuned")(**batch).loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("file", "field", "value"),
    [
        ("config", "normalize_before", True),
        ("config", "tie_word_embeddings", False),
        ("config", "activation_function", "mish"),
        ("config", "decoder_attention_heads", 5),
        ("config", "pad_token_id", TOKENS),
        ("config", "eos_token_id", [0, 1]),
        ("generation_config", "do_sample", True),
        ("generation_config", "no_repeat_ngram_size", 3),
        ("generation_config", "bad_words_ids", [[1, 2]]),
        ("generation_config", "forced_eos_token_id", 5),
        ("generation_config", "forced_bos_token_id", 0),
        ("generation_config", "num_beams", 10**6),
    ],
)
def test_a_field_is_refused_by_name(trestle, folder, file, field, value):
    edit(folder / f"{file}.json", **{field: value})
    assert f"{file}.json: {field}" in trestle.run("summary", "model", status=2).stderr


@pytest.mark.parametrize(
    ("name", "rows", "words"),
    [("lm_head.weight", TOKENS, "differ"), ("model.encoder.embed_positions.weight", POSITIONS, "sines")],
)
def test_a_table_that_would_be_ignored_is_refused(trestle, folder, name, rows, words):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: torch.ones(rows, 24)}, path)
    assert words in trestle.run("summary", "model", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["chat", "model"], "is a translation model"),
        (["serve", "model"], "is a translation model"),
        (["generate", "model", "--prompt=a", "--top-k=3"], "--top-k is not for a translation model"),
        (["generate", "model", "--prompt=a"], "has no tokenizers"),
        (["generate", "model", "--prompt=a", "--set=target.banned_ids=90"], "there are 90 tokens"),
        (
            ["generate", "model", "--prompt=a", "--set=decoder/attention.causal=false"],
            "[decoder/0/attention] mixes",
        ),
        (["generate", "model", "--prompt=a", "--set=decoder/cross.window=3"], "[decoder/0/cross] mixes"),
        (["convert", "model", "copy", "--set=encoder/attention.window=3"], "[encoder/0/attention] does not"),
        (["convert", "model", "copy.gguf"], "can be written"),
    ],
)
def test_what_it_cannot_do_is_refused(trestle, folder, arguments, words):
    assert words in trestle.run(*arguments, status=2).stderr


TEXTS = [
    "one two three",
    "  two   spaces, a\ttab, ﬁve and \uff12 ",
    "zéro 🙂🙂 unknown QQ",
    ">>fra<< one",
    ">>xyz<<one >>fra<<",
    ">>one",
    "one </s> two <pad><unk>",
]


@pytest.fixture(scope="module")
def with_text(tmp_path_factory, source):
    pytest.importorskip("sentencepiece")
    stand_in = runpy.run_path(str(source / "Applications/Translator/stand_in.py"))
    root = tmp_path_factory.mktemp("text")
    stand_in["main"](root)
    shutil.copytree(root / "model", root / "untrained")
    sides = [[pair[side] for pair in stand_in["pairs"](300)] for side in (0, 1)]
    vocabulary = stand_in["write_tokenizer"](root / "model", sides, 40, [">>fra<<"])
    stand_in["seeded_model"](len(vocabulary), spread=0.3).save_pretrained(root / "model")
    return root


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("separate", [False, True])
def test_text_is_encoded_and_decoded_alike(trestle, with_text, separate):
    model = shutil.copytree(with_text / "model", trestle.folder / "model")
    if separate:
        pieces = list(json.loads((model / "vocab.json").read_text()))
        pieces[2:-1] = pieces[-2:1:-1]
        (model / "target_vocab.json").write_text(json.dumps({piece: i for i, piece in enumerate(pieces)}))
        (model / "tokenizer_config.json").write_text('{"separate_vocabs": true}')
    trestle.run("convert", "model", "model.safetensors")
    trestle.run("convert", "model.safetensors", "copy")
    ours = trestle.json("generate", "model.safetensors", "--prompt", "\n".join(TEXTS))
    for name in "model", "copy":
        tokenizer = transformers.MarianTokenizer.from_pretrained(trestle.folder / name)
        for text, result in zip(TEXTS, ours, strict=True):
            ids = tokenizer(text, split_special_tokens=True, return_tensors="pt").input_ids
            assert result["source"] == ids[0].tolist()
            assert result["text"] == tokenizer.decode(result["tokens"], skip_special_tokens=True)
    assert len({result["text"] for result in ours}) > 2


def test_python_translates_as_the_command_does(trestle, with_text):
    package = pytest.importorskip("trestle", reason="this build has no bindings for python")
    lines = trestle.json("generate", with_text / "model", "--prompt", "\n".join(TEXTS * 5), "--max-tokens=9")
    assert package.load(with_text / "model").translate(TEXTS * 5, max_tokens=9) == [
        line["text"] for line in lines
    ]


def test_unknown_characters_cannot_spell_a_special_token(trestle, with_text):
    model = shutil.copytree(with_text / "model", trestle.folder / "model")
    (model / "vocab.json").write_text((model / "vocab.json").read_text().replace("</s>", "</S>"))
    (model / "tokenizer_config.json").write_text('{"eos_token": "</S>"}')
    (result,) = trestle.json("generate", "model", "--prompt", "one </S>")
    assert result["source"][-2:] == [1, 0]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("target.spm", "text", "target.spm: it is not a SentencePiece model"),
        ("source.spm", "", "source.spm: it is not a SentencePiece model"),
        ("vocab.json", '{"a": 1, "b": 1}', "another piece has that id"),
        ("vocab.json", '{"a": 99999}', "expected an id below"),
        ("vocab.json", '{"a": 1}', "<unk> is missing"),
    ],
)
def test_a_bad_tokenizer_is_refused(trestle, with_text, name, content, words):
    (shutil.copytree(with_text / "model", trestle.folder / "model") / name).write_text(content)
    assert words in trestle.run("summary", "model", status=2).stderr


def test_a_translation_cannot_drive_the_terminal(trestle, with_text):
    path = shutil.copytree(with_text / "model", trestle.folder / "model") / "vocab.json"
    vocabulary = json.loads(path.read_text())
    path.write_text(json.dumps({text + "\033[2J" * ("<" not in text): id for text, id in vocabulary.items()}))
    arguments = ["generate", "model", "--prompt=one", "--max-tokens=4"]
    piped = trestle.run(*arguments).stdout
    ours, theirs = pty.openpty()
    subprocess.run([trestle.path, *arguments], cwd=trestle.folder, stdout=theirs, check=True)
    shown = os.read(ours, 4096).decode()
    os.close(ours)
    os.close(theirs)
    assert "\033" in piped and shown.strip() == piped.replace("\033[2J", "").strip()


def test_it_learns_to_translate_from_sentence_pairs(trestle, with_text):
    settings = ["source.input_shape=16", "target.input_shape=16", "train_set.type=sentence_pairs"]
    settings += ["optimizer.learning_rate=0.001", "model.epochs=8", "model.batch_size=32", "model.threads=1"]
    train = ["train", with_text / "untrained", *(f"--set={setting}" for setting in settings)]
    trestle.run(*train, f"--set=train_set.path={with_text}/train.tsv", "--save=tuned.safetensors")
    pairs = [line.split("\t") for line in (with_text / "held_out.tsv").read_text().splitlines()]
    application = [trestle.path.parent / "Applications/translator", "--model", "tuned.safetensors"]

    def translate(text):
        return subprocess.run(application, input=text.encode(), cwd=trestle.folder, capture_output=True)

    blank, *lines = (
        translate("\ufeff \r\n" + "\r\n".join(pair[0] for pair in pairs)).stdout.decode().splitlines()
    )
    assert blank == ""
    assert sum(line == pair[1] for line, pair in zip(lines, pairs, strict=True)) > 0.9 * len(pairs)
    assert b"line 2: it has 101 tokens, and the model takes 64" in translate("one\n" + "one " * 100).stderr

    for line, words in ("one", "there are 0 tabs"), ("one " * 40 + "\tun", "raise its input_shape"):
        (trestle.folder / "bad.tsv").write_text(f"one\tun\n{line}\n")
        message = trestle.run(*train, "--set=train_set.path=bad.tsv", status=2).stderr
        assert "bad.tsv:2" in message
        assert words in message
