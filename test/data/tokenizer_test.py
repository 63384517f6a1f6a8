"""The tokenizer gives the ids of the `tokenizers` package, and each reads the other's files."""

import json
import random
import subprocess

import pytest
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

LLAMA = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = "the and of token tokens training naive It's WE'LL they've x = { } ( ) ; // ... -- _ 7 42 3.14"
PIECES = [
    *WORDS.split(),
    *["1234567890123", "\u0663\u0664", "\u00bd", "caf\u00e9", "cafe\u0301", "a\u0301\u0323", "\u212b"],
    *["\u1112\u1161\u11ab", "\ud55c\uad6d", "\u4f60\u597d", "\u043c\u0438\u0440", "\u0915\u093c\u093f"],
    *[
        "\U0001f600",
        "\U0001f469\u200d\U0001f4bb",
        "\U0001f1ef\U0001f1f5",
        "\u2764\ufe0f",
        "\ufeff",
        "\0",
        "\x04",
    ],
    *[" "] * 12,
    *[
        "  ",
        "    ",
        "\t",
        "\n",
        "\n\n",
        "\r\n",
        " \n ",
        "\u00a0",
        "\u0085",
        "\u180e",
        "\u2028",
        "\u3000",
        "\x1c",
    ],
    *["<|endoftext|>", "<|im_start|>", "<|im_", "<tool>", "<tool>s", "<bos>"],
]


def mixed_text(seed, pieces=20_000):
    return "  " + "".join(random.Random(seed).choices(PIECES, k=pieces))


def raw(trestle, *arguments, given):
    result = subprocess.run([trestle.path, "tokenize", *arguments], input=given, capture_output=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def encode(trestle, path, text, *options):
    return [int(word) for word in raw(trestle, "encode", path, *options, given=text.encode()).split()]


def check_ids(trestle, path, text):
    theirs = Tokenizer.from_file(str(path))
    assert encode(trestle, path, text, "--read-special") == theirs.encode(text, add_special_tokens=False).ids
    theirs.encode_special_tokens = True
    assert encode(trestle, path, text) == theirs.encode(text, add_special_tokens=False).ids


def train_theirs(style, path):
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama"))
    bytes_only = ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = {
        "gpt2": ByteLevel(add_prefix_space=False),
        "prefix": Sequence([Digits(), Split("...", "isolated"), ByteLevel(add_prefix_space=True)]),
        "smollm": Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]),
        "llama": Sequence([Split(Regex(LLAMA), "isolated"), bytes_only]),
        "qwen": Sequence([Split(Regex(LLAMA.replace("{1,3}", "")), "isolated"), bytes_only]),
    }[style]
    tokenizer.decoder = decoders.ByteLevel()
    if style == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([mixed_text(0)], trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<bos>"])
    tokenizer.add_tokens(
        [AddedToken("<tool>", normalized=False), AddedToken("<tool>s", normalized=False), "\n\n "]
    )
    if style == "llama":
        template = processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", tokenizer.token_to_id("<bos>"))]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    file = json.loads(tokenizer.to_str())
    # Without some of its merges, ignore_merges makes a difference.
    del file["model"]["merges"][::7]
    path.write_text(json.dumps(file))
    return path


@pytest.mark.parametrize("style", ["gpt2", "prefix", "smollm", "llama", "qwen"])
def test_their_files_give_their_ids_and_are_written_back(trestle, style, tmp_path, monkeypatch):
    path = train_theirs(style, tmp_path / "theirs.json")
    text = mixed_text(1)
    check_ids(trestle, path, text)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "a.txt").write_text("some text")
    (tmp_path / "m.ini").write_text(
        "[Model]\nloss = cross\nepochs = 1\n[Optimizer]\ntype = sgd\n"
        "[train_set]\ntype = text\npath = a.txt\ntokenizer_path = theirs.json\n"
        "[in]\ntype = embedding\ninput_shape = 1:1:4\nin_dim = 1000\nout_dim = 2\n"
        "[out]\ntype = fully_connected\nunit = 1000\nactivation = softmax\n"
    )
    trestle.run("train", "m.ini", "--save", "m.safetensors")
    with safe_open(tmp_path / "m.safetensors", "np") as checkpoint:
        written = json.loads(checkpoint.metadata()["data"])["inputs"]["in"]["tokenizer"]
    assert Tokenizer.from_str(written).encode(text).ids == Tokenizer.from_file(str(path)).encode(text).ids


@pytest.mark.parametrize(
    "pattern",
    [r"^ ?\p{L}|\p{L}+|.", r"(?<=,| )\p{L}|\p{L}{2}", r"\p{L}+$|\p{L}+ +\d|\b..|.", r"\p{L}(?=....e)|\s+"],
)
def test_a_word_may_depend_on_what_surrounds_it(trestle, pattern, tmp_path):
    path = train_theirs("llama", tmp_path / "theirs.json")
    file = json.loads(path.read_text())
    file["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = pattern
    path.write_text(json.dumps(file))
    check_ids(trestle, path, "".join(random.Random(3).choices([*WORDS.split(), *"    ,\n"], k=30_000)))


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_files_on_a_megabyte_of_prose_code_and_emoji(trestle, source, name):
    try:
        path = hf_hub_download(name, "tokenizer.json")
    except Exception as problem:
        pytest.skip(f"{name} cannot be downloaded: {problem}")
    files = sorted([*source.glob("docs/*.md"), *source.glob("model/*.cpp")])
    text = "".join(file.read_text() for file in files) + mixed_text(2, 200_000)
    assert len(text.encode()) > 1_000_000
    check_ids(trestle, path, text)


@pytest.fixture
def ours(trestle):
    (trestle.folder / "a.txt").write_text(mixed_text(0))
    trestle.run("tokenize", "train", "a.txt", "--output", "t.json", "--vocab-size", 900, "--special", "the")
    return trestle.folder / "t.json"


def test_our_files_load_there_and_give_the_same_ids(trestle, ours):
    text = mixed_text(3)
    check_ids(trestle, ours, text)
    theirs = Tokenizer.from_file(str(ours))
    assert theirs.get_vocab_size() == 900
    assert [theirs.id_to_token(id) for id in (896, 899)] == ["<|endoftext|>", "the"]
    assert theirs.decode(encode(trestle, ours, text)) == text
    assert max(encode(trestle, ours, text)) < 896


def test_any_bytes_come_back(trestle, ours):
    given = random.Random(4).randbytes(50_000) + mixed_text(4).encode()[:-1] + b"\xf0\x9f"
    assert raw(trestle, "decode", ours, given=raw(trestle, "encode", ours, given=given)) == given
    assert raw(trestle, "decode", ours, given=raw(trestle, "encode", ours, given=b"")) == b""
    assert trestle.run("tokenize", "decode", ours, "--ids", "[72, 105]").stdout == "Hi"
    assert "'7x' is not an id" in trestle.run("tokenize", "decode", ours, "--ids", "7x", status=2).stderr
    assert "the id 900" in trestle.run("tokenize", "decode", ours, "--ids", "900", status=2).stderr


@pytest.mark.parametrize("unit", ["token", " ", "\n ", "7", "\u0301\u0323"])
def test_a_word_of_a_megabyte(trestle, tmp_path, unit):
    path = train_theirs("qwen", tmp_path / "theirs.json")
    text = unit * (1_000_000 // len(unit.encode())) + "x"
    assert encode(trestle, path, text) == Tokenizer.from_file(str(path)).encode(text).ids


def test_version_2_files(trestle, ours):
    file = json.loads(ours.read_text())
    pattern = file["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    file["version"] = "2.0"
    file["pre_tokenizer"] = {
        "type": "Split",
        "pattern": {"Regex": {"pattern": pattern, "syntax": "oniguruma"}},
    }
    file["post_processor"] = {"type": "TemplateProcessing", "single": [{"ids": [896]}, {"seq": "A"}]}
    file["model"]["byte_level"] = True
    newer = ours.with_name("newer.json")
    newer.write_text("\ufeff" + json.dumps(file))
    assert encode(trestle, newer, mixed_text(5)) == encode(trestle, ours, mixed_text(5))


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("version", "3.0", "version '3.0'"),
        ("pre_tokenizer", {"type": "Metaspace"}, "pre-tokenizer 'Metaspace'"),
        ("pre_tokenizer", None, "no ByteLevel"),
        ("pre_tokenizer.pretokenizers.0.behavior", "Removed", "'Removed'"),
        ("pre_tokenizer.pretokenizers.0.pattern.Regex", "(a", "pattern '(a' is not valid"),
        ("pre_tokenizer.pretokenizers.0.pattern.Regex", r"\d{1,3}+", "'}+'"),
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}, "normalizer 'NFKC'"),
        ("post_processor", {"type": "RobertaProcessing"}, "'RobertaProcessing'"),
        ("decoder", {"type": "WordPiece"}, "decoder 'WordPiece'"),
        ("truncation", {"max_length": 5}, "'truncation'"),
        ("model.type", "Unigram", "model 'Unigram'"),
        ("model.byte_fallback", True, "'byte_fallback'"),
        ("model.dropout", 0.1, "'dropout'"),
        ("model.end_of_word_suffix", "</w>", "'end_of_word_suffix'"),
        ("model.merges.0", ["a", "zzz"], "merge 1 needs 'zzz'"),
        ("model.vocab.a", 98, "both have the id 98"),
        ("model.vocab.a", 2**40, "the id of 'a'"),
        ("model.vocab", 5, "damaged"),
        ("added_tokens.0.lstrip", True, "'lstrip' in the added token '<|endoftext|>'"),
        ("added_tokens.0.id", 5, "another token's"),
    ],
)
def test_what_is_unknown_is_refused_by_name(trestle, ours, place, value, message):
    owner = file = json.loads(ours.read_text())
    *steps, last = [int(step) if step.isdigit() else step for step in place.split(".")]
    for step in steps:
        owner = owner[step]
    owner[last] = value
    ours.write_text(json.dumps(file))
    error = trestle.run("tokenize", "encode", "t.json", "--text", "a", status=2).stderr
    assert "t.json: " in error and message in error


def test_training_says_what_is_wrong(trestle, ours):
    def train(*arguments, status=2):
        return trestle.run("tokenize", "train", *arguments, status=status).stderr

    assert "from 259" in train("a.txt", "--output", "u.json", "--vocab-size", 100)
    assert "must end in .json" in train("a.txt", "--output", "a.txt")
    assert "cannot read 'b.txt'" in train("b.txt", "--output", "u.json")
    assert "repeats too little" in train("a.txt", "--output", "u.json", "--vocab-size", 100_000, status=0)
