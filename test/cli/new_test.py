"""`trestle new` writes a model that learns from the data as it is."""

import csv
import gzip
import struct

import numpy as np
import pytest
from PIL import Image

X = np.random.default_rng(0).normal(size=(400, 3))
COLOURS = np.random.default_rng(1).choice(["red", "green", "blue"], 400)


def learn(trestle, *arguments, epochs=None):
    """The INI file's text, and the last epoch."""
    trestle.run("new", *arguments)
    lines = trestle.json("train", "model.ini", *([f"--set=model.epochs={epochs}"] if epochs else []))
    return (trestle.folder / "model.ini").read_text(), lines[-1]


def write_table(path, columns, header=True):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [[name for name, _ in columns]] * header + list(zip(*(c for _, c in columns), strict=True))
        )


def test_a_table_with_words_gaps_and_names(trestle):
    price = 250_000 + 40_000 * X[:, 0] + 60_000 * (COLOURS == "red")
    columns = {"id": range(400), "price": price, "colour": COLOURS, "area": 100 + 30 * X[:, 0]}
    columns |= {"owner": [f"p{i}" for i in range(400)], "age": ["", *X[1:, 1]], "sold": X[:, 2] > 0}
    write_table(trestle.folder / "homes.csv", list(columns.items()))
    text, last = learn(trestle, "homes.csv", "--labels=price", epochs=20)
    assert "features = area, sold, colour\n" in text
    assert all(f"'{name}'" in text for name in ("id", "owner", "age"))
    assert last["valid_rmse"] < 0.1 * price.std()
    assert len(trestle.json("predict", "model.ini", "--input=homes.csv")) == 400


@pytest.mark.parametrize("seed", range(6))
def test_any_names_of_columns_and_files_stay_text(trestle, seed):
    random = np.random.default_rng(seed)
    odd = [
        "2",
        "1",
        "-1",
        "a,b",
        "x..y",
        "x.",
        ".y",
        "#3",
        "a;b",
        "a'b\"",
        "end\\",
        "two\n[model]",
        "numbers",
        "Words",
        "größe",
        "same",
        "same",
    ]
    data = [*X.T, X[:, 1] * 2, X[:, 2] * 2, COLOURS, ["", *X[1:, 0]]]
    data = [*(data[i] for i in random.permutation(len(data))), np.where(X[:, 0] > 0, "up\\", "down")]
    name = random.choice(["a #1.csv", "it's;.csv", "a,b.csv"])
    write_table(
        trestle.folder / name, list(zip(random.permutation(odd), data, strict=False)), header=seed > 0
    )
    text, last = learn(trestle, name, epochs=5)
    assert text.lower().count("\n[model]") == 1
    assert last["valid_accuracy"] > 0.85


@pytest.mark.parametrize("parts", [[""], ["train", "val", "test"]])
def test_folders_of_images(trestle, parts):
    random = np.random.default_rng(0)
    for part in parts:
        for number, name in enumerate(["bus", "train"] if part == "" else ["red", "green", "blue"]):
            (folder := trestle.folder / "photos" / part / name).mkdir(parents=True)
            for i in range(10):
                pixels = random.integers(0, 99, (40 + i % 3, 160, 3)) + 150 * np.eye(3)[number]
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{i}.bmp")
    text, last = learn(trestle, "photos", epochs=8)
    assert "input_shape = 3:16:64" in text
    assert last["valid_accuracy" if parts == [""] else "test_accuracy"] == 1


def test_held_out_images_without_classes_are_left_out(trestle):
    for name in "train/a", "train/b", "val", "test/unknown":
        (folder := trestle.folder / "photos" / name).mkdir(parents=True)
        for i in range(3):
            Image.new("L", (4, 4)).save(folder / f"{i}.png")
    assert trestle.run("new", "photos").stderr.count("is left out") == 2
    assert "valid_loss" in trestle.json("train", "model.ini", "--set=model.epochs=1")[-1]


def test_classes_are_counted_when_a_word_comes_late(trestle):
    write_table(trestle.folder / "t.csv", [("x", X[:, 0]), ("route", [*np.arange(399) % 40, "night"])])
    assert "one of 41 classes" in learn(trestle, "t.csv", epochs=1)[0]


@pytest.mark.parametrize(
    ("labels", "words"),
    [(["1.5x", *X[1:, 1]], "holds numbers, but also '1.5x'"), ([f"n{i}" for i in range(400)], "too many")],
)
def test_labels_that_never_repeat_are_not_classes(trestle, labels, words):
    write_table(trestle.folder / "t.csv", [("x", X[:, 0]), ("y", labels)])
    assert words in trestle.run("new", "t.csv", status=2).stderr


@pytest.mark.parametrize(
    ("sample", "dtype", "labels", "layer"),
    [
        ((), "f4", "values", "hidden1"),
        ((5,), "f8", "one-hot", "hidden1"),
        ((4, 2), "f4", "ids", "lstm"),
        ((6, 5), "u1", "ids", "1:6:5"),
        ((8, 8, 3), "u1", "values", "3:8:8"),
        ((2, 1, 6), "f4", "ids", "2:1:6"),
    ],
)
def test_arrays(trestle, sample, dtype, labels, layer):
    random = np.random.default_rng(0)
    y = random.integers(0, 2, 300)
    np.save(trestle.folder / "x.npy", (random.uniform(0, 50, (300, *sample)).T + 100 * y).T.astype(dtype))
    np.save(
        trestle.folder / "y.npy", {"ids": y, "one-hot": np.eye(2)[y], "values": np.c_[y + 0.5, -y]}[labels]
    )
    text, last = learn(trestle, "x.npy", "--labels=y.npy", epochs=10)
    assert layer in text
    assert last["valid_rmse"] < 0.2 if labels == "values" else last["valid_accuracy"] == 1


def test_idx_files_from_another_folder(trestle):
    for name, header, count in ("images-idx3", (0x803, 9, 4, 4), 144), ("labels-idx1", (0x801, 9), 9):
        data = struct.pack(f">{len(header)}I", *header) + bytes(i % 3 for i in range(count))
        (trestle.folder / f"t-{name}-ubyte.gz").write_bytes(gzip.compress(data))
    (trestle.folder / "models").mkdir()
    assert "one of 3 classes" in trestle.run("new", "t-images-idx3-ubyte.gz", "models/m.ini").stdout
    trestle.run("train", "models/m.ini", "--set=model.epochs=1")
    assert (trestle.folder / "models/m.safetensors").exists()


def test_text(trestle):
    (trestle.folder / "song.txt").write_text("row your boat, " * 100)
    learn(trestle, "song.txt", epochs=20)
    assert trestle.run("generate", "model.ini", "--prompt=row y", "--temperature=0").stdout.startswith(
        "our boat"
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.csv"], "no file or folder missing.csv"),
        (["t.csv", "old.ini"], "already there"),
        (["x.npy", "y.npy"], "--labels"),
        (["t.csv", "--labels=sise"], "did you mean 'size'"),
        (["t.csv", "--labels=name"], "fewer than two values"),
        (["t.csv", "--labels=size,name"], "2 columns"),
        (["x.npy"], "--labels"),
        (["x.npy", "--labels=y.npy"], "as many samples"),
        (["x.npy", "--labels=gaps.npy"], "gaps.npy holds NaN"),
        (["."], "a folder of PNG"),
        (["old.ini"], "give a folder"),
    ],
)
def test_mistakes_are_named(trestle, arguments, words):
    (trestle.folder / "t.csv").write_text("name,size\na,1\na,2\n")
    (trestle.folder / "old.ini").write_text("mine")
    np.save(trestle.folder / "x.npy", X)
    np.save(trestle.folder / "y.npy", [1])
    np.save(trestle.folder / "gaps.npy", [np.nan, *X[1:, 0]])
    assert words in trestle.run("new", *arguments, status=2).stderr
    assert [path.read_text() for path in trestle.folder.glob("*.ini")] == ["mine"]
