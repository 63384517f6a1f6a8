"""Times the tokenizer beside the installed `tokenizers` package, in processor time on one thread.

Usage: tokenizer_rate.py TOKENIZER.json TEXT [VOCAB_SIZE]

Trestle's encoding time is the whole command's, less that of the same command on an empty text.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import tokenizers

PROGRAM = os.environ.get("TRESTLE", str(Path(__file__).resolve().parent.parent / "build" / "trestle"))


def processor_time() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = processor_time()
        work()
        times.append(processor_time() - start)
    return min(times)


def ours(*arguments: str) -> float:
    return seconds(lambda: subprocess.run([PROGRAM, "tokenize", *arguments], check=True, capture_output=True))


def compare_encoding(tokenizer: str, path: str) -> None:
    text = Path(path).read_text()
    pieces = [text[start : start + 10_000] for start in range(0, len(text), 10_000)]
    # From 1.0 on, a tokenizer is compiled before it encodes.
    loaded = tokenizers.Tokenizer.from_file(tokenizer)
    encode = loaded.compile().encode_batch if hasattr(loaded, "compile") else loaded.encode_batch_fast
    theirs = seconds(lambda: encode(pieces), repeats=1)
    own = ours("encode", tokenizer, path, "--count") - ours("encode", tokenizer, "--text", "")
    megabytes = Path(path).stat().st_size / 1e6
    print(f"encode: Trestle {megabytes / own:.1f} MB/s, tokenizers {megabytes / theirs:.1f} MB/s")


def compare_training(path: str, size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "tokenizer.json"
        own = ours("train", path, "--output", str(output), "--vocab-size", str(size))
        file = json.loads(output.read_text())
    file["model"].update(vocab={}, merges=[])
    untrained = tokenizers.Tokenizer.from_str(json.dumps(file))
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    theirs = seconds(lambda: untrained.train([path], trainer), repeats=1)
    print(f"train {size} tokens: Trestle {own:.2f} s, tokenizers {theirs:.2f} s")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(1)
    print(f"tokenizers {tokenizers.__version__}")
    compare_encoding(sys.argv[1], sys.argv[2])
    if len(sys.argv) == 4:
        compare_training(sys.argv[2], int(sys.argv[3]))
