"""A worker that runs inference in ONNX Runtime, on the CPU, with all of its graph optimisations."""

import gc
import io
import os

import onnxruntime
import torch

import torch_peer
import worker
from networks import Network
from tables import Row


def prepare(network: Network, row: Row, mode: str) -> worker.Step:
    inputs = torch_peer.random_inputs(network, row.batch, "cpu")
    file = io.BytesIO()
    # This exporter keeps LSTM and GRU as single ops, which ONNX Runtime has kernels for.
    torch.onnx.export(torch_peer.build(network, probabilities=True).eval(), tuple(inputs), file, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = 1 if mode == "one-thread" else len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(file.getvalue(), options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for argument, x in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_cpu_input(argument.name, x.numpy())
    binding.bind_output(session.get_outputs()[0].name)
    session.run_with_iobinding(binding)
    return worker.Step(lambda: session.run_with_iobinding(binding), {"version": onnxruntime.__version__})


if __name__ == "__main__":
    worker.serve(prepare, gc.collect)
