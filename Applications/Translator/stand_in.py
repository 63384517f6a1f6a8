"""Writes an untrained Marian model, and sentences that say numbers in English and in French.

Usage: stand_in.py FOLDER

The model goes to FOLDER/model, and the sentences to FOLDER/train.tsv and FOLDER/held_out.tsv.
"""

import io
import json
import random
import sys
from pathlib import Path

import sentencepiece
import torch
import transformers

ENGLISH = "zero one two three four five six seven eight nine"
FRENCH = "zéro un deux trois quatre cinq six sept huit neuf"


def pairs(count: int) -> list[tuple[str, str]]:
    draw = random.Random(0)
    numbers = {tuple(draw.choices(range(10), k=draw.randint(1, 6))): 0 for _ in range(count)}
    english, french = ENGLISH.split(), FRENCH.split()
    return [(" ".join(english[i] for i in row), " ".join(french[i] for i in row)) for row in numbers]


def write_tokenizer(folder: Path, sides: list[list[str]], pieces: int, more: list[str]) -> dict[str, int]:
    """As in OPUS-MT, both languages share one vocabulary, whose last token is the padding."""
    known = {"</s>": 0, "<unk>": 0}
    for name, lines in zip(("source.spm", "target.spm"), sides, strict=True):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=pieces,
            hard_vocab_limit=False,
            character_coverage=1,
            num_threads=1,
            minloglevel=2,
        )
        (folder / name).write_bytes(model.getvalue())
        processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        known |= dict.fromkeys(map(processor.id_to_piece, range(3, processor.get_piece_size())), 0)
    vocabulary = {piece: number for number, piece in enumerate([*known, *more, "<pad>"])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    return vocabulary


def seeded_model(
    tokens: int, blocks: int = 2, width: int = 64, heads: int = 4, positions: int = 64, spread: float = 0.02
) -> transformers.MarianMTModel:
    """With the other settings of OPUS-MT."""
    config = transformers.MarianConfig(
        vocab_size=tokens,
        pad_token_id=tokens - 1,
        decoder_start_token_id=tokens - 1,
        d_model=width,
        max_position_embeddings=positions,
        activation_function="swish",
        scale_embedding=True,
        init_std=spread,
    )
    config.encoder_layers = config.decoder_layers = blocks
    config.encoder_attention_heads = config.decoder_attention_heads = heads
    config.encoder_ffn_dim = config.decoder_ffn_dim = 4 * width
    torch.manual_seed(0)
    model = transformers.MarianMTModel(config)
    search = model.generation_config
    search.num_beams, search.max_length = 4, positions
    search.bad_words_ids, search.renormalize_logits = [[tokens - 1]], True
    model.train(False)
    return model


def main(folder: Path) -> None:
    (folder / "model").mkdir(parents=True)
    sentences = pairs(6000)
    for name, some in ("train.tsv", sentences[:-200]), ("held_out.tsv", sentences[-200:]):
        (folder / name).write_text("".join(f"{english}\t{french}\n" for english, french in some))
    sides = [[pair[side] for pair in sentences] for side in (0, 1)]
    seeded_model(len(write_tokenizer(folder / "model", sides, 64, []))).save_pretrained(folder / "model")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
