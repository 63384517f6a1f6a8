"""Writes small valid inputs for each target of targets.cpp, into a folder of its name.

Usage: seeds.py TRESTLE FOLDER
"""

import gzip
import importlib.util
import io
import json
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
import torch
from PIL import Image
from safetensors import safe_open
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

SOURCE = Path(__file__).resolve().parents[2]
TABLE = 'a,b,kind\n1.5,-2,cat\n0.25,3e2,"d ""o"" g"\n7,true,émeu\n'
TURNS = [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "Hi"}]
CLASSIFIER = """[model] loss=cross [optimizer] type=adam [train_set] type=csv path=t.csv normalize=true
    [out] type=fully_connected input_shape=2 unit=3 activation=softmax"""
SMALL_GPT = """block.repeat=1 tokens.input_shape=4 tokens.in_dim=264 tokens.out_dim=2 head.unit=264
    block/attention.num_heads=1 train_set.type=text train_set.path=t.txt
    train_set.tokenizer_path=tokenizer.json"""
GRAPH = """<ir_version: 10, opset_import: ["": 21, "own": 1]>
    main (float[n, 2] x, bool c) => (float[n, 2] y) <int16[2] w = {1, -2}, double[1] d = {0.5}> {
      k = Constant<value_floats = [1.0, 2.0]>()
      f = Cast<to = 1>(w)
      t = own.Twice<slope = 0.5>(f)
      y = If(c) <then_branch = a () => (float[n, 2] p) { p = Add(x, k) },
                 else_branch = b () => (float[n, 2] q) { q = Mul(x, t) }>
    }
    <domain: "own", opset_import: ["": 21]>
    Twice <slope> (a) => (b) { m = LeakyRelu<alpha: float = @slope>(a)  b = Add(m, m) }"""


def written(write, *arguments, **options):
    buffer = io.BytesIO()
    write(buffer, *arguments, **options)
    return buffer.getvalue()


def made_by_the_command(program):
    def run(*arguments):
        subprocess.run([program, *arguments], check=True, stdout=subprocess.DEVNULL)

    def read(*names):
        return [Path(name).read_bytes() for name in names]

    Path("t.csv").write_text(TABLE)
    Path("t.txt").write_text("In the beginning was the word, and the word was a token.\n")
    Path("m.ini").write_text("\n".join(CLASSIFIER.split()))
    run("train", "m.ini", "--save=m.safetensors")
    run("train", "m.ini", "--save=m.bin")
    run("convert", "m.safetensors", "m.onnx")
    run("tokenize", "train", "t.txt", "--vocab-size=264", "--output=tokenizer.json")
    changes = [f"--set={setting}" for setting in SMALL_GPT.split()]
    run("train", SOURCE / "Applications/Transformer/gpt2.ini", *changes, "--save=gpt.safetensors")
    run("convert", "gpt.safetensors", "gpt.gguf")
    run("convert", "gpt.safetensors", "gpt/")
    with safe_open("m.safetensors", "np") as file:
        metadata = file.metadata()
    text = {"chat_template": "t", "end_tokens": [1], "starts_with_bos": False}
    return {
        "bin": read("m.bin"),
        "config": [*read("gpt/config.json"), *map(json.dumps, other_configs())],
        "description": [metadata["description"]],
        "gguf": read("gpt.gguf"),
        "onnx": [*read("m.onnx"), onnx.parser.parse_model(GRAPH).SerializeToString()],
        "profile": [metadata["data"], json.dumps({"inputs": {"a": {"text": text}}, "labels": {}})],
        "safetensors": read("m.safetensors"),
        "tokenizer": [*read("tokenizer.json"), small_tokenizer()],
    }


def other_configs():
    sizes = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    rope = ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
    scaling = dict.fromkeys(rope, 2) | {"rope_type": "llama3"}
    yield dict.fromkeys(sizes, 4) | {"model_type": "llama", "rope_scaling": scaling, "eos_token_id": [1, 2]}
    halves = [f"{a}_{b}" for a in ("encoder", "decoder") for b in ("layers", "attention_heads", "ffn_dim")]
    ids = {"pad_token_id": 7, "decoder_start_token_id": 7, "eos_token_id": 0, "bad_words_ids": [[7]]}
    yield dict.fromkeys([*halves, "d_model", "vocab_size", "num_beams"], 8) | ids | {"model_type": "marian"}
    yield {"</s>": 0, "<unk>": 1, "▁a": 2, "<pad>": 7}
    yield {"weight_map": {"a": "1.safetensors"}, "chat_template": [{"name": "default", "template": "t"}]}


def small_tokenizer():
    tokenizer = Tokenizer(models.BPE({"e": 0, "n": 1, "en": 2, "Ġ": 3}, [("e", "n")]))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(r"\s*\p{L}+"), "isolated"), pre_tokenizers.Digits()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel()])
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 4)])
    return tokenizer.to_str()


def arrays():
    values = np.arange(6).reshape(2, 3)
    return [
        written(np.save, values.astype(kind, order=order))
        for kind in ("<f4", ">i2", "u8", "?")
        for order in "CF"
    ]


def images():
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9, 4), dtype=np.uint8))
    exif = Image.Exif()
    exif[0x112] = 6
    kinds = {"PNG": ["RGBA", "LA", "P", "1"], "JPEG": ["RGB", "L"], "BMP": ["RGB", "1"]}
    for kind, modes in kinds.items():
        for mode in modes:
            yield written(picture.convert(mode).save, kind, exif=exif, progressive=mode == "L")


def torch_files():
    weight = torch.arange(6.0).reshape(2, 3)
    state = {"model": torch.nn.Linear(2, 1).state_dict(), "views": [weight.T, weight[1:].half()], "epoch": 3}
    for zipped in True, False:
        yield written(
            lambda file, zipped=zipped: torch.save(state, file, _use_new_zipfile_serialization=zipped)
        )


def keras_configs():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    from keras import layers

    def small(value):
        """Without what the importer never reads, so that more mutations matter."""
        if isinstance(value, dict):
            unread = ("initializer", "regularizer", "constraint", "dtype", "build_config", "registered_name")
            return {key: small(item) for key, item in value.items() if not key.endswith(unread)}
        return [small(item) for item in value] if isinstance(value, list) else value

    image = [layers.SeparableConv2D(2, 3), layers.BatchNormalization(), layers.Conv2DTranspose(2, 2, 2)]
    image += [layers.MaxPooling2D(), layers.Reshape((-1, 2)), layers.Bidirectional(layers.LSTM(2))]
    ids = keras.Input((4,))
    x = layers.Embedding(5, 2)(ids)
    y = layers.Concatenate()([x, layers.MultiHeadAttention(1, 2)(x, x, key=x)])
    built = [keras.Sequential([keras.Input((6, 6, 1)), *image]), keras.Model(ids, layers.Dense(2)(y))]
    return [json.dumps(small(json.loads(model.to_json()))) for model in built]


def seeds(program):
    templates = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    files = [path.read_bytes() for path in SOURCE.glob("[Ab]*/*/*.ini") if path.stat().st_size < 3000]
    idx = struct.pack(">3i", 0x802, 2, 3) + bytes(range(6))
    options = {"model": "m", "max_tokens": 4, "top_p": 0.5, "stop": ["\n"], "tools": [], "stream_options": {}}
    parts = {"role": "user", "content": [{"type": "text", "text": "a"}]}
    asked = [{"prompt": "a"}, {"prompt": [[1, 2]]}, {"messages": [*TURNS, parts]}]
    pieces = {"sentencepiece": "0a00", "pieces": ["a", "b"], "unknown": 0, "end": 1, "pad": 1, "start": 1}
    tables = [
        TABLE,
        TABLE.replace(",", ";").replace(".", ","),
        "sep=|\r\nword|a|b|y\r\nx|1|2|0\r\n",
        "1\t2\n",
    ]
    return made_by_the_command(program) | {
        "chat": [
            (templates / f"{name}.jinja").read_text() + "\0user\0 Grüß dich\u2003\0assistant\0Hi"
            for name in ("smollm2", "llama3")
        ],
        # A table's length chooses the model that reads it.
        "csv": [table + "\n" * blanks for table in tables for blanks in range(4)],
        "idx": [idx, gzip.compress(idx), struct.pack(">2i2h", 0xB01, 2, -1, 1)],
        "image": images(),
        "ini": files,
        "keras": keras_configs(),
        "layers": files,
        "npy": arrays(),
        "openai": [json.dumps(options | body) for body in asked],
        "pieces": [json.dumps(pieces)],
        "renames": ["features.*=conv*  # a note\r\nencoder.layer.*.attention=block/*\na=\n"],
        "text": [f'\ufeff{{"text": "a\\n\\u00e9"}}\r\n\r\n{json.dumps({"messages": TURNS})}\n'],
        "torch": torch_files(),
    }


if __name__ == "__main__":
    program, folder = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["XDG_CACHE_HOME"] = scratch
        made = {target: list(examples) for target, examples in seeds(program).items()}
    for target, examples in made.items():
        (folder / target).mkdir(parents=True, exist_ok=True)
        for number, example in enumerate(examples):
            (folder / target / f"seed-{number}").write_bytes(
                example.encode() if isinstance(example, str) else example
            )
