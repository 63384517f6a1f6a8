"""Writes Hugging Face folders with the shapes of real models and seeded weights, for timing.

Usage: llama_shapes.py NAME FOLDER
"""

import itertools
import json
import struct
import sys
from pathlib import Path

import numpy as np

# Width, blocks, heads, key heads, hidden width and tokens. Each has a tied head.
SHAPES = {
    "135m": (576, 30, 9, 3, 1536, 49152),  # SmolLM2-135M
    "1b": (2048, 16, 32, 8, 8192, 128256),  # Llama 3.2 1B
    "3b": (3072, 28, 24, 8, 8192, 128256),  # Llama 3.2 3B, whose heads are 128 wide
}


def tokenizer(size: int) -> dict[str, object]:
    """Bytes, runs of letters, and an end token. Digits stay one token each."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(byte) for byte in printable] + [chr(256 + i) for i in range(256 - len(printable))]
    runs = (
        "".join(run) for n in (2, 3, 4) for run in itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=n)
    )
    words = list(itertools.islice(runs, size - len(tokens) - 1))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": size - 1, "content": "<|endoftext|>", "special": True, **flags}],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate([*tokens, *words, "<|endoftext|>"])},
            "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        },
    }


def write(name: str, folder: Path) -> int:
    """Returns the bytes of the weights, which are bf16."""
    width, blocks, heads, key_heads, hidden, tokens = SHAPES[name]
    keys = width // heads * key_heads
    block = {
        "input_layernorm": [width],
        "post_attention_layernorm": [width],
        **{
            f"self_attn.{x}_proj": [rows, width]
            for x, rows in zip("qkvo", (width, keys, keys, width), strict=True)
        },
        "mlp.gate_proj": [hidden, width],
        "mlp.up_proj": [hidden, width],
        "mlp.down_proj": [width, hidden],
    }
    shapes = {"embed_tokens": [tokens, width], "norm": [width]}
    shapes |= {f"layers.{i}.{part}": shape for i in range(blocks) for part, shape in block.items()}
    header, end = {}, 0
    for part, shape in shapes.items():
        start, end = end, end + 2 * int(np.prod(shape))
        header[f"model.{part}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)

    # Drawing a billion numbers takes long, so matrices repeat a pool whose size is a prime.
    generator = np.random.default_rng(0)
    pool = ((generator.standard_normal(1_000_003, np.float32) / 50).view(np.uint32) >> 16).astype(np.uint16)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in shapes.values():
            ones = np.full(shape[0], 0x3F80, np.uint16)
            file.write(
                (
                    ones
                    if len(shape) == 1
                    else np.resize(np.roll(pool, generator.integers(len(pool))), shape)
                ).data
            )
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": width,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "intermediate_size": hidden,
        "vocab_size": tokens,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "bos_token_id": tokens - 1,
        "eos_token_id": tokens - 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer(tokens)))
    return end


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
