"""A small problem, and what the command makes of it."""

import numpy as np
import pytest

INI = """[model] loss=cross batch_size=16 epochs=3 [optimizer] type=adam learning_rate=0.05
    [train_set] type=npy path=x.npy labels=y.npy validation_split=0.2
    [hidden] type=fully_connected input_shape=6 unit=8 activation=relu
    [out] type=fully_connected unit=3 activation=softmax"""


@pytest.fixture
def train_by_command(trestle):
    """Leaves m.ini, its data and m.safetensors in the command's folder, and returns the epochs."""

    def train(x, y):
        np.save(trestle.folder / "x.npy", x)
        np.save(trestle.folder / "y.npy", y)
        (trestle.folder / "m.ini").write_text("\n".join(INI.split()))
        return trestle.json("train", "m.ini", "--save=m.safetensors")

    return train
