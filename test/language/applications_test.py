"""The commands in the language models' READMEs: on little data, and in full with TRESTLE_FULL=1."""

import re
import subprocess

import pytest


@pytest.fixture
def follow(trestle, source):
    """Runs a README's commands, with these changes to their text, and returns what each printed."""
    (trestle.folder / "build").symlink_to(trestle.path.parent)
    (trestle.folder / "Applications").symlink_to(source / "Applications")

    def run(name, changes=()):
        text = re.search(
            r"```sh\n(.*?)```", (source / "Applications" / name / "README.md").read_text(), re.S
        )[1]
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        return [
            subprocess.run(
                line, shell=True, cwd=trestle.folder, check=True, stdout=subprocess.PIPE, text=True
            ).stdout
            for line in text.splitlines()
        ]

    return run


def share_of_real_words(written, folder):
    known = set(re.findall(r"\w+", (folder / "text.txt").read_text()))
    words = re.findall(r"\w+", written)
    assert len(set(words)) > 10
    return sum(word in known for word in words) / len(words)


def test_the_transformer_on_genesis(follow, trestle):
    *_, written = follow("Transformer", [("rev22:21", "gen50:26")])
    assert share_of_real_words(written, trestle.folder) > 0.7


def test_the_transformer_writes_recognisable_text(follow, trestle, slow):
    *_, trained, written = follow("Transformer")
    assert float(re.findall(r"valid loss ([\d.]+)", trained)[-1]) < 3.3
    assert share_of_real_words(written, trestle.folder) > 0.95


def right_answers(printed):
    return [(int(right), int(count)) for right, count in re.findall(r"(\d+) of (\d+) held-out", printed)]


def test_nanochat_runs_every_stage(follow, trestle):
    printed, _ = follow("NanoChat", [("model.ini sums", "model.ini sums 0 0.03")])
    assert len(right_answers(printed)) == 2
    saved = {path.stem for path in (trestle.folder / "sums").glob("*.safetensors")}
    assert saved == {"pretraining", "fine-tuning", "grpo"}


def test_grpo_raises_the_accuracy_on_held_out_sums(follow, trestle, slow):
    printed, answer = follow("NanoChat")
    (before, count), (after, _) = right_answers(printed)
    assert after - before > 0.1 * count
    assert after > 0.85 * count
    assert answer.strip().isdigit()
    # With so much data nearly every other sum comes up, so what does not is what was held out.
    data = "".join((trestle.folder / "sums" / name).read_text() for name in ("text.txt", "chats.jsonl"))
    seen = {frozenset(pair) for pair in re.findall(r"(\d+) (?:\+|plus) (\d+)", data)}
    unseen = sum({str(a), str(b)} not in seen for a in range(100) for b in range(100))
    assert count <= unseen < count + 10
