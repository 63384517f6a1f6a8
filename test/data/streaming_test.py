"""Data sets that are larger than the memory that the command may take."""

import json
import resource
import struct

import numpy as np
import pytest
from PIL import Image

LIMIT = 160 << 20
SIDE = 256
SAMPLES = 3 * LIMIT // 2 // SIDE**2
MODEL = f"""[model] loss=cross batch_size=16 threads=1 [optimizer] type=sgd
    [train_set] cache_mib=8 workers=2 validation_split=0.1
    [pool] type=pooling2d pooling=global_average input_shape=1:{SIDE}:{SIDE}
    [out] type=fully_connected unit=2 activation=softmax"""


def limit_memory():
    """The limit counts what a process allocates, and not the files that it maps to read."""
    resource.setrlimit(resource.RLIMIT_DATA, (LIMIT, LIMIT))


def zeros(path, header, size):
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + size)


def idx(folder):
    zeros(folder / "x", struct.pack(">4i", 0x803, SAMPLES, SIDE, SIDE), SAMPLES * SIDE**2)
    zeros(folder / "y", struct.pack(">2i", 0x801, SAMPLES), SAMPLES)
    return SAMPLES, ["type=idx", "path=x", "labels=y"]


def npy(folder):
    np.lib.format.open_memmap(folder / "x.npy", "w+", np.int8, (SAMPLES, SIDE, SIDE))
    np.save(folder / "y.npy", np.zeros(SAMPLES, int))
    return SAMPLES, ["type=npy", "path=x.npy", "labels=y.npy"]


def records(folder):
    zeros(folder / "x", b"", SAMPLES * (SIDE**2 + 2))
    return SAMPLES // 4, ["type=file", "path=x"]


def table(folder):
    with (folder / "x.csv").open("w") as file:
        file.writelines("0," * SIDE**2 + f"{row % 2}\n" for row in range(SAMPLES // 4))
    return SAMPLES // 4, ["type=csv", "path=x.csv"]


def images(folder):
    Image.new("L", (SIDE, SIDE)).save(folder / "black.png")
    for number in range(SAMPLES):
        (folder / f"x/{number % 2}").mkdir(parents=True, exist_ok=True)
        (folder / f"x/{number % 2}/{number}.png").hardlink_to(folder / "black.png")
    return SAMPLES, ["type=dir", "path=x"]


@pytest.mark.parametrize("make", [idx, npy, records, table, images])
def test_data_larger_than_memory_streams(trestle, make):
    (trestle.folder / "m.ini").write_text("\n".join(MODEL.split()))
    samples, settings = make(trestle.folder)
    options = (f"--set=train_set.{key}" for key in settings)
    epoch = json.loads(trestle.run("train", "m.ini", "--json", *options, preexec_fn=limit_memory).stdout)
    assert epoch["samples"] + epoch["valid_samples"] == samples


def test_wide_rows_here_and_there_do_not_add_up(trestle):
    (trestle.folder / "m.ini").write_text("[in]\ntype=input\ninput_shape=2\n")
    rows = ("1,2\n" * (3 + gap) + "1,2" + "," * 270_000 + "\n" for gap in range(60))
    (trestle.folder / "x.csv").write_text("".join(rows))
    trestle.run("predict", "m.ini", "--threads=1", "--input=x.csv", "--output=y.npy", preexec_fn=limit_memory)
    assert len(np.load(trestle.folder / "y.npy")) == sum(range(4, 64))
