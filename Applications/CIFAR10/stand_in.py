"""Write 3,000 tinted Fashion-MNIST images in the binary format of CIFAR-10, as a stand-in for it."""

import gzip
from pathlib import Path

import numpy as np

SOURCE = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
COUNT = 500 * len(FILES)


def read(name: str, header: int, size: int) -> np.ndarray:
    with gzip.open(SOURCE / name) as file:
        return np.frombuffer(file.read(header + COUNT * size), np.uint8, offset=header)


def main() -> None:
    folder = Path(__file__).parent / "data"
    if any(folder.glob("*.bin")):
        print(f"{folder} already holds images, which are left as they are")
        return
    grey = read("t10k-images-idx3-ubyte.gz", 16, 28 * 28).reshape(COUNT, 1, 28, 28)
    tints = np.random.default_rng(0).uniform(0.4, 1, (COUNT, 3, 1, 1))
    images = np.pad(grey * tints, [(0, 0), (0, 0), (2, 2), (2, 2)]).reshape(COUNT, -1)
    records = np.column_stack([read("t10k-labels-idx1-ubyte.gz", 8, 1), images.astype(np.uint8)])
    folder.mkdir(exist_ok=True)
    for name, part in zip(FILES, np.split(records, len(FILES)), strict=True):
        part.tofile(folder / name)
    (folder / "batches.meta.txt").write_text("\n".join(CLASSES) + "\n")


if __name__ == "__main__":
    main()
