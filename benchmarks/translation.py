"""Times translation beside `transformers`, and CTranslate2 if that is installed, on the shape of OPUS-MT.

The weights are seeded, so no translation ends early: each has 24 tokens, from a source of 8 to 40. Every
program gets the sources sorted by length, as ids. Each figure is in tokens a second, the best of two runs.
Trestle's include making the plans, except on a GPU. The last column counts the translations that equal those
of `transformers`.
"""

import argparse
import importlib.util
import os
import random
import runpy
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

SOURCE = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("TRESTLE", SOURCE / "build" / "trestle")).parent
STAND_IN = runpy.run_path(str(SOURCE / "Applications/Translator/stand_in.py"))
TOKENS, LENGTH = 59514, 24
PAD = TOKENS - 1
# Beams, sentences in a batch, and sentences in all.
CASES = [(4, 1, 6), (4, 32, 64), (1, 1, 6), (1, 32, 64)]

Rows = list[list[int]]
Timed = tuple[float, Rows]


def opus_model() -> transformers.MarianMTModel:
    model: transformers.MarianMTModel = STAND_IN["seeded_model"](
        TOKENS, blocks=6, width=512, heads=8, positions=512, spread=0.1
    )
    model.model.shared.weight.data *= 0.2  # Or each token would only repeat itself.
    model.generation_config.max_length, model.generation_config.forced_eos_token_id = LENGTH + 1, None
    return model


def ours(folder: Path, settings: list[str], sources: Rows, beams: int, batch: int) -> Timed:
    command = [str(BUILD / "test/language/translate_ids"), str(folder), str(batch), f"target.beams={beams}"]
    text = "".join(" ".join(map(str, row)) + "\n" for row in sources)
    result = subprocess.run(command + settings, input=text, capture_output=True, text=True, check=True)
    seconds, setup = map(float, result.stderr.split()[-2:])
    rows = [list(map(int, line.split())) for line in result.stdout.splitlines()]
    return seconds - (0 if "model.engine=cpu" in settings else setup), rows


def with_transformers(model: transformers.MarianMTModel, sources: Rows, beams: int, batch: int) -> Timed:
    began, rows = time.perf_counter(), []
    for start in range(0, len(sources), batch):
        some = [torch.tensor(row) for row in sources[start : start + batch]]
        ids = torch.nn.utils.rnn.pad_sequence(some, batch_first=True, padding_value=PAD).to(model.device)
        rows += model.generate(ids, attention_mask=ids != PAD, num_beams=beams)[:, 1:].tolist()
    return time.perf_counter() - began, rows


def ctranslate_peer(folder: Path, device: str, precision: str) -> Callable[[Rows, int, int], Timed]:
    """Its converter needs a tokenizer, and it takes pieces instead of ids."""
    ctranslate2 = importlib.import_module("ctranslate2")
    write = partial(STAND_IN["write_tokenizer"], folder)
    sides = [["a b c"]] * 2
    ids = write(sides, 8, [f"w{i}" for i in range(TOKENS - len(write(sides, 8, [])))])
    pieces = list(ids)
    ctranslate2.converters.TransformersConverter(str(folder)).convert(str(folder / "ct2"))
    translator = ctranslate2.Translator(
        str(folder / "ct2"),
        device=device,
        compute_type="bfloat16" if precision == "bf16" and device == "cuda" else "float32",
        intra_threads=torch.get_num_threads(),
    )

    def run(sources: Rows, beams: int, batch: int) -> Timed:
        texts = [[pieces[i] for i in row] for row in sources]
        began = time.perf_counter()
        results = translator.translate_batch(
            texts, max_batch_size=batch, beam_size=beams, max_decoding_length=LENGTH
        )
        return time.perf_counter() - began, [
            [ids[piece] for piece in result.hypotheses[0]] for result in results
        ]

    return run


def main(engine: str, precision: str) -> None:
    device = "cpu" if engine == "cpu" else "cuda"
    model, draw = opus_model(), random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_pretrained(folder)
        model.to(device, torch.bfloat16 if precision == "bf16" else torch.float32)
        programs: dict[str, Callable[[Rows, int, int], Timed]] = {
            "Trestle": partial(ours, folder, [f"model.engine={engine}", f"model.precision={precision}"]),
            "transformers": partial(with_transformers, model),
        }
        if importlib.util.find_spec("ctranslate2"):
            programs["CTranslate2"] = ctranslate_peer(folder, device, precision)
        print("| Beams | Batch |", " | ".join(programs), "| Speed-up | The same |")
        for beams, batch, count in CASES:
            sources = [[*draw.choices(range(2, PAD), k=draw.randint(7, 39)), 0] for _ in range(count)]
            sources.sort(key=len, reverse=True)
            best = [min(program(sources, beams, batch) for _ in range(2)) for program in programs.values()]
            rates = [sum(map(len, rows)) / seconds for seconds, rows in best]
            same = sum(own == other for own, other in zip(best[0][1], best[1][1], strict=True))
            cells = [beams, batch, *(f"{rate:,.0f}" for rate in rates), f"{rates[0] / max(rates[1:]):.2f}x"]
            print("|", " | ".join(map(str, cells)), f"| {same} of {count} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", nargs="?", default="cpu")
    parser.add_argument("precision", nargs="?", default="fp32", choices=["fp32", "tf32", "bf16"])
    main(**vars(parser.parse_args()))
