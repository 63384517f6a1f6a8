"""Pretraining, fine-tuning on conversations and generation, as a user runs them."""

import json
import subprocess

import numpy as np
import pytest

VERSE = "Über den Wolken, 5 € the café sings."
CAPITALS = {"France": "Paris", "Peru": "Lima", "Japan": "東京"}
SMALL = ["block.repeat=1", "tokens.input_shape=36", "tokens.in_dim=320", "tokens.out_dim=32", "head.unit=320"]
SMALL += ["block/attention.num_heads=2", "optimizer.learning_rate=0.01", "model.batch_size=8"]


@pytest.fixture(scope="module")
def trained(module_trestle, source):
    """In its folder, base.safetensors knows the verse and chat.safetensors the capitals."""
    trestle = module_trestle
    (trestle.folder / "text.txt").write_text(f"{VERSE}\n" * 64)
    with (trestle.folder / "chat.jsonl").open("w") as file:
        for country, capital in list(CAPITALS.items()) * 16:
            turns = [("user", country), ("assistant", capital)]
            for each in turns, [("system", "Shout"), turns[0], ("assistant", capital.upper())]:
                print(json.dumps({"messages": [{"role": r, "content": c} for r, c in each]}), file=file)
    trestle.run("tokenize", "train", "text.txt", "chat.jsonl", "--vocab-size=290", "--output=tokenizer.json")
    data = [
        "type=text",
        "path=text.txt",
        "documents=line",
        "packing=best_fit",
        "tokenizer_path=tokenizer.json",
    ]
    settings = [*SMALL, "model.epochs=12", *(f"train_set.{key}" for key in data)]
    model = source / "Applications/Transformer/gpt2.ini"
    trestle.run("train", model, *(f"--set={setting}" for setting in settings), "--save=base.safetensors")
    settings = ["train_set.path=chat.jsonl", "train_set.documents=", "model.epochs=20"]
    trestle.run("train", "base.safetensors", *(f"--set={s}" for s in settings), "--save=chat.safetensors")
    for name in "text.txt", "chat.jsonl", "tokenizer.json":
        (trestle.folder / name).unlink()
    return trestle


def test_a_pretrained_model_goes_on_to_the_end_of_a_document(trained, engine, request):
    if engine == "opencl":
        request.getfixturevalue("slow")
    arguments = ["generate", "base.safetensors", "--prompt=Über den", "--temperature=0", "--engine", engine]
    (result,) = trained.json(*arguments)
    assert (result["text"], result["end"]) == (VERSE.removeprefix("Über den"), "stop")
    assert result["prompt_tokens_per_s"] > 0
    assert result["tokens_per_s"] > 0
    decoded = trained.run("tokenize", "decode", "base.safetensors", "--ids", result["tokens"]).stdout
    assert decoded == result["text"] + "<|endoftext|>"
    assert trained.run(*arguments, "--stop=café", "--stop=€").stdout == " Wolken, 5 \n"


def test_a_fine_tuned_model_answers(trained):
    arguments = ["generate", "chat.safetensors", "--temperature=0"]
    for country, capital in CAPITALS.items():
        assert trained.run(*arguments, "--chat", "--prompt", country).stdout == capital + "\n"
    (trained.folder / "question.txt").write_bytes(b"\xef\xbb\xbfPeru")
    assert trained.run(*arguments, "--system=Shout", "--prompt-file=question.txt").stdout == "LIMA\n"
    command = [trained.path, *arguments, "--chat", "--prompt-file=/dev/stdin"]
    assert subprocess.run(command, cwd=trained.folder, input=b"Peru", capture_output=True).stdout == b"Lima\n"
    refused = subprocess.run(command, cwd=trained.folder, input=b"\xff\xfeP\0", capture_output=True)
    assert b"/dev/stdin is UTF-16" in refused.stderr


def test_greedy_tokens_are_those_of_predict(trained):
    arguments = ["generate", "chat.safetensors", "--prompt=<|im_end|>", "--temperature=0", "--ignore-end"]
    (result,) = trained.json(*arguments)
    assert "context of 36 tokens is full" in trained.run(*arguments).stderr
    prompt = trained.run("tokenize", "encode", "chat.safetensors", "--text=<|im_end|>").stdout.split()
    ids = [287, *map(int, prompt), *result["tokens"]]
    assert (len(ids), result["prompt_tokens"], result["end"]) == (37, len(prompt) + 1, "context")
    np.save(trained.folder / "x.npy", [ids[:-1]])
    trained.run("predict", "chat.safetensors", "--input=x.npy", "--output=y.npy")
    assert (
        np.load(trained.folder / "y.npy").squeeze()[len(prompt) :, :290].argmax(1).tolist()
        == result["tokens"]
    )


def test_the_seed_picks_the_text(trained):
    arguments = [
        "generate",
        "base.safetensors",
        "--prompt",
        "",
        "--temperature=5",
        "--top-k=50",
        "--top-p=0.9",
    ]
    texts = [trained.json(*arguments, "--max-tokens=9", f"--seed={seed}")[0]["tokens"] for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def test_another_tokenizer_gets_a_warning(trained):
    (trained.folder / "other.txt").write_text("abab abab")
    trained.run("tokenize", "train", "other.txt", "--output=other.json")
    result = trained.run("generate", "base.safetensors", "--prompt=a", "--tokenizer=other.json")
    assert "not the one that the model was trained with" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "--prompt"),
        (["--prompt", "0" * 36], "37 tokens, and the context holds 36"),
        (["--prompt=a", "--max-tokens=0"], "at least 1"),
        (["--prompt=a", "--temperature=-1"], "temperature is -1"),
        (["--prompt=a", "--top-p=nan"], "top-p"),
        (["--prompt=a", "--stop", ""], "stop string"),
        (["--prompt-file=missing.txt"], "missing.txt"),
        (["--prompt=a", "--set=block/0/attention.causal=false"], "[block/0/attention] looks at later tokens"),
    ],
)
def test_mistakes_are_named(trained, arguments, words):
    assert words in trained.run("generate", "base.safetensors", *arguments, status=2).stderr
