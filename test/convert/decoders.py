"""Tiny seeded language models from `transformers`, and ways to run them there and here."""

import json

import numpy as np
import pytest
import tokenizers
import torch
from safetensors import safe_open

transformers = pytest.importorskip("transformers", reason="transformers needs Python 3.11")

TOKENS, CONTEXT = 300, 48
TEXT = "In the beginning was the word, and the word was a token: café 12345!\n"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
SIZES = {
    "hidden_size": 24,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

IDS = np.random.default_rng(0).integers(0, TOKENS, (2, CONTEXT))
SCORES = ["--set", "loss.type=activation", "--set", "loss.activation=none"]


def make_tokenizer(with_bos):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer.train_from_iterator([TEXT] * 3, 280, show_progress=False, special_tokens=specials)
    plain = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    if with_bos:
        plain.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, bos_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def seeded_model(kind, settings, noise=0.3):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=TOKENS, bos_token_id=0, eos_token_id=2, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        # Biases and gains too, or a mix-up between them would not show.
        weight.data += noise * torch.randn_like(weight)
    return model.eval()


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def their_logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor(ids)).logits.numpy()


def our_logits(trestle, model, *options, ids=IDS):
    np.save(trestle.folder / "ids.npy", ids.astype(np.float32))
    trestle.run("predict", model, "--input", "ids.npy", "--output", "scores.npy", *SCORES, *options)
    return np.load(trestle.folder / "scores.npy").reshape(*ids.shape, -1)


def greedy(trestle, model, prompt, count, *options):
    arguments = ["--prompt", prompt, "--temperature", 0, "--max-tokens", count]
    return trestle.json("generate", model, *arguments, *options)[0]


def text_format(path):
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()["data"])["inputs"]["tokens"]["text"]
