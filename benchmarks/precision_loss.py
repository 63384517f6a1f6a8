"""Compare the validation losses of two small transformers after 500 steps on a text in each precision.

For each seed, every precision starts from the same weights and sees the same batches. The exit status is 1
if the mean loss of bf16 is more than 1% from that of tf32, or that of fp8 more than 2%.
"""

import argparse
import itertools
import json
import math
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EPOCHS, STEPS, BATCH, LENGTH, VOCABULARY = 2, 500, 16, 256, 1024
ALLOWED = {"tf32": 0.0, "bf16": 0.01, "fp8": 0.02}
# The rate of each application's file, and what it needs to be this small.
MODELS = {"gpt2": (0.0006, []), "nanochat": (0.004, ["block/attention.window={128 | 0}"])}


def output(*command: object) -> str:
    return subprocess.run(
        [str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="at least 4 MB of UTF-8")
    parser.add_argument("--engine", default="cuda")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trestle", type=Path, default=ROOT / "build/trestle")
    args = parser.parse_args()

    def train(model: str, precision: str, seed: int) -> tuple[int, float]:
        rate, own = MODELS[model]
        settings = [
            *own,
            *f"model.epochs={EPOCHS} model.batch_size={BATCH}".split(),
            *["block.repeat=6", "block/attention.num_heads=6"],
            *f"tokens.input_shape={LENGTH} tokens.in_dim={VOCABULARY} tokens.out_dim=384".split(),
            *f"head.unit={VOCABULARY} optimizer.warmup_steps=30".split(),
            *(f"LearningRateScheduler.{key}" for key in ["type=cosine", f"decay_steps={STEPS + EPOCHS}"]),
            f"LearningRateScheduler.max_learning_rate={rate}",
            f"LearningRateScheduler.min_learning_rate={rate / 10}",
            *(f"train_set.{key}" for key in ["type=text", f"validation_split={held_out}"]),
            f"train_set.path={args.text.resolve()}",
            f"train_set.tokenizer_path={tokenizer}",
        ]
        options = [f"--engine={args.engine}", f"--precision={precision}", f"--seed={seed}", "--json"]
        file = ROOT / f"Applications/Transformer/{model}.ini"
        lines = output(args.trestle, "train", file, *options, *(f"--set={setting}" for setting in settings))
        epochs = [json.loads(line) for line in lines.splitlines()]
        return sum(math.ceil(epoch["samples"] / BATCH) for epoch in epochs), epochs[-1]["valid_loss"]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(6) as pool:
        tokenizer = Path(folder) / "tokenizer.json"
        output(
            args.trestle, "tokenize", "train", args.text, "--vocab-size", VOCABULARY, "--output", tokenizer
        )
        rows = math.ceil(
            int(output(args.trestle, "tokenize", "encode", tokenizer, args.text, "--count")) / LENGTH
        )
        held_out = 1 - STEPS // EPOCHS * BATCH / rows
        runs = list(itertools.product(range(args.seeds), MODELS, ALLOWED))
        results = dict(zip(runs, pool.map(lambda run: train(run[1], run[2], run[0]), runs), strict=True))

    met = True
    print("| Model | Precision | Steps | Validation loss for each seed | Mean against tf32 |")
    print("|---|---|--:|---|--:|")
    for model, precision in itertools.product(MODELS, ALLOWED):
        losses, exact = (
            [results[seed, model, each][1] for seed in range(args.seeds)] for each in (precision, "tf32")
        )
        gap = statistics.mean(losses) / statistics.mean(exact) - 1
        met = met and abs(gap) <= ALLOWED[precision]
        listed = ", ".join(f"{loss:.4f}" for loss in losses)
        print(f"| {model} | {precision} | {results[0, model, precision][0]} | {listed} | {gap:+.2%} |")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
