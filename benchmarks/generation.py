"""Times `trestle generate` on the CPU beside a PyTorch loop with a KV cache, on two sizes of GPT-2.

Usage: generation.py [PROMPT_TOKENS] [NEW_TOKENS]

Both use fp32 and random weights, and sample at a temperature of 1. Each figure is the best of three runs.
"""

import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

SOURCE = Path(__file__).resolve().parent.parent
PROGRAM = os.environ.get("TRESTLE", str(SOURCE / "build" / "trestle"))
CONTEXT, HEAD = 1024, 64
# Blocks, width and vocabulary.
MODELS = {"GPT-2": (12, 768, 50304), "narrow": (6, 256, 8192)}


class Peer:
    def __init__(self, blocks: int, width: int, vocabulary: int) -> None:
        self.tokens, self.places = torch.randn(vocabulary, width) / 50, torch.randn(CONTEXT, width) / 50
        self.norm = torch.nn.LayerNorm(width)
        sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        self.blocks = [[torch.nn.Linear(*size) for size in sizes] for _ in range(blocks)]
        self.caches = [torch.zeros(2, 1, width // HEAD, CONTEXT, HEAD) for _ in range(blocks)]

    def next_token(self, ids: torch.Tensor, start: int) -> torch.Tensor:
        end = start + len(ids)
        x = self.tokens[ids] + self.places[start:end]
        for (qkv, output, up, down), cache in zip(self.blocks, self.caches, strict=True):
            heads = qkv(self.norm(x)).view(len(ids), 3, 1, -1, HEAD).permute(1, 2, 3, 0, 4)
            cache[..., start:end, :] = heads[1:]
            y = F.scaled_dot_product_attention(heads[0], *cache[..., :end, :], is_causal=start == 0)
            x = x + output(y[0].transpose(0, 1).flatten(1))
            x = x + down(F.gelu(up(self.norm(x)), approximate="tanh"))
        return torch.multinomial(F.linear(self.norm(x[-1:]), self.tokens)[0].softmax(0), 1)

    @torch.inference_mode()
    def rates(self, prompt: int, count: int) -> tuple[float, float]:
        began = time.perf_counter()
        token = self.next_token(torch.zeros(prompt, dtype=torch.long), 0)
        filled = time.perf_counter()
        for place in range(prompt, prompt + count):
            token = self.next_token(token, place)
        return prompt / (filled - began), count / (time.perf_counter() - filled)


def write_tokenizer(folder: Path, size: int) -> None:
    """Digits stay one token each."""
    words = ["".join(random.choices(string.ascii_lowercase, k=6)) for _ in range(size)]
    (folder / "words.txt").write_text(" ".join(words * 2))
    command = [PROGRAM, "tokenize", "train", "words.txt", f"--vocab-size={size}", "--output=tokenizer.json"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def our_rates(folder: Path, shape: tuple[int, int, int], prompt: int, count: int) -> tuple[float, float]:
    blocks, width, vocabulary = shape
    settings = [f"block.repeat={blocks}", f"tokens.out_dim={width}", f"tokens.in_dim={vocabulary}"]
    settings += [f"head.unit={vocabulary}", f"block/attention.num_heads={width // HEAD}"]
    command = [
        PROGRAM,
        "generate",
        str(SOURCE / "Applications/Transformer/gpt2.ini"),
        "--json",
        "--ignore-end",
    ]
    command += ["--tokenizer=tokenizer.json", "--prompt", "0" * (prompt - 1), f"--max-tokens={count}"]
    command += [f"--set={setting}" for setting in settings]
    result = json.loads(subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout)
    return result["prompt_tokens_per_s"], result["tokens_per_s"]


def main(prompt: int = 256, count: int = 64) -> None:
    print("| Model | Prompt: Trestle | PyTorch | New tokens: Trestle | PyTorch |")
    for name, shape in MODELS.items():
        peer = Peer(*shape)
        with tempfile.TemporaryDirectory() as folder:
            write_tokenizer(Path(folder), shape[2])
            runs = [
                our_rates(Path(folder), shape, prompt, count) + peer.rates(prompt, count) for _ in range(3)
            ]
        print("|", name, "|", " | ".join(f"{max(run[i] for run in runs):,.0f}" for i in (0, 2, 1, 3)), "|")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
