"""Downloads a ResNet-18 that was trained on ImageNet, and writes it as resnet18.onnx beside this file."""

from pathlib import Path

import torch
import transformers

model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").eval()
torch.onnx.export(
    model,
    (torch.zeros(2, 3, 224, 224),),
    Path(__file__).with_name("resnet18.onnx"),
    dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
    optimize=False,  # Keeps the batch norms, which would otherwise be folded into the convolutions.
    external_data=False,
    verbose=False,
)
