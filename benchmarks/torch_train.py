"""Train the network of Applications/FashionMNIST in PyTorch, written to reach its accuracy soonest.

The data stays on the device, and on a GPU each step replays one CUDA graph in bf16. torch.compile and cuDNN's
benchmark mode are left out: they take longer to start than the whole run does. Prints a line for each epoch.
"""

import argparse
import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The files are unpacked while PyTorch is imported.
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--device", default="cuda")
options = parser.parse_args()
names = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
files = ThreadPoolExecutor().map(lambda name: gzip.decompress((options.folder / name).read_bytes()), names)

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

BATCH, EPOCHS, FIRST_RATE, LAST_RATE = 64, 4, 2e-3, 2e-5
device, on_gpu = options.device, options.device == "cuda"


def next_set() -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = (
        torch.frombuffer(bytearray(next(files)), dtype=torch.uint8, offset=header).to(device)
        for header in (16, 8)
    )
    return images.view(-1, 1, 28, 28) / 255, labels.long()


torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
    *(nn.Linear(3136, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)),
).to(device, memory_format=torch.channels_last)
(images, labels), (test_images, test_labels) = next_set(), next_set()
steps = len(labels) // BATCH
rate = torch.tensor(FIRST_RATE, device=device)
optimizer = torch.optim.Adam(model.parameters(), rate, fused=True, capturable=on_gpu)
picked = torch.arange(BATCH, device=device)


def predict(x: torch.Tensor) -> torch.Tensor:
    with torch.autocast(device, torch.bfloat16, on_gpu, cache_enabled=False):
        return model(x).float()


def eager_step() -> None:
    optimizer.zero_grad(set_to_none=True)
    F.cross_entropy(predict(images[picked]), labels[picked]).backward()
    optimizer.step()
    rate.sub_((FIRST_RATE - LAST_RATE) / (EPOCHS * steps))


step = eager_step
if on_gpu:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            eager_step()
    with torch.cuda.graph(graph, stream=stream):
        eager_step()
    step = graph.replay

for epoch in range(1, EPOCHS + 1):
    model.train()
    for indices in torch.randperm(len(labels), device=device)[: steps * BATCH].view(steps, BATCH):
        picked.copy_(indices)
        step()
    model.eval()
    with torch.no_grad():
        guesses = torch.cat([predict(x).argmax(1) for x in test_images.split(2000)])
    accuracy = (guesses == test_labels).float().mean().item()
    print(json.dumps({"epoch": epoch, "valid_accuracy": accuracy}), flush=True)
