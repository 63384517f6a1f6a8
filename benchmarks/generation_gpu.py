"""Times `trestle generate` and `trestle serve` on a GPU in bf16, beside compiled `transformers`.

Usage: generation_gpu.py [--shapes 135m 1b] [--types Q8_0 Q4_0] [--no-peer]

Weights are seeded, and sampling is at a temperature of 1. Each figure is the best of three runs.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_shapes

PROGRAM = os.environ.get("TRESTLE", str(Path(__file__).resolve().parent.parent / "build" / "trestle"))
ON_GPU = ("--engine", "cuda", "--precision", "bf16")
SHORT, LONG, NEW, STREAMS, RUNS = 32, 4000, 256, 32, 3


def generate(model: Path, prompt: int) -> tuple[float, float]:
    """Tokens a second: the prompt's, and new ones."""
    command = [PROGRAM, "generate", str(model), *ON_GPU, "--prompt", "7" * prompt, "--max-tokens", str(NEW)]
    runs = [json.loads(subprocess.check_output([*command, "--ignore-end", "--json"])) for _ in range(RUNS)]
    return max(run["prompt_tokens_per_s"] for run in runs), max(run["tokens_per_s"] for run in runs)


def serve(model: Path) -> tuple[float, float]:
    """New tokens a second as one client and as STREAMS see them, with their prompts and HTTP included."""
    command = [
        PROGRAM,
        "serve",
        str(model),
        *ON_GPU,
        "--port",
        "0",
        "--streams",
        str(STREAMS),
        "--context",
        "1024",
    ]
    with (
        subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as server,
        ThreadPoolExecutor(STREAMS) as pool,
    ):
        assert server.stdout
        try:
            url = json.loads(server.stdout.readline())["url"].removesuffix("/v1")
            client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def ask(number: int) -> int:
                body = json.dumps(
                    {"prompt": [number] * SHORT, "max_tokens": NEW, "ignore_eos": True}
                ).encode()
                request = urllib.request.Request(
                    f"{url}/v1/completions", body, {"Content-Type": "application/json"}
                )
                with client.open(request) as answer:
                    return int(json.load(answer)["usage"]["completion_tokens"])

            def rate(clients: int, run: int) -> float:
                began = time.perf_counter()
                return sum(pool.map(ask, range(run * clients, (run + 1) * clients))) / (
                    time.perf_counter() - began
                )

            # The first runs also make plans.
            alone, together = (max(rate(clients, run) for run in range(RUNS + 2)) for clients in (1, STREAMS))
            return alone, together
        finally:
            server.terminate()


def peer(folder: Path) -> float:
    """New tokens a second. A static cache makes `generate` compile the step into a CUDA graph."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    prompt = torch.full((1, SHORT), 22, device="cuda")

    def rate() -> float:
        began = time.perf_counter()
        options = {"do_sample": True, "top_k": 0, "min_new_tokens": NEW, "max_new_tokens": NEW}
        model.generate(prompt, cache_implementation="static", pad_token_id=0, **options).cpu()
        return NEW / (time.perf_counter() - began)

    return max(rate() for _ in range(RUNS + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["135m", "1b"], choices=llama_shapes.SHAPES)
    parser.add_argument("--types", nargs="*", default=["Q8_0", "Q4_0"])
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name) / shape
            size = llama_shapes.write(shape, folder)
            rate = generate(folder, SHORT)[1]
            print(f"{shape}: {rate:.0f} tokens/s, reading {rate * size / 1e9:.0f} GB/s", flush=True)
            print("  a long prompt: {:.0f}, and then {:.0f}".format(*generate(folder, LONG)), flush=True)
            print("  served to one client: {:.0f}, and to many: {:.0f}".format(*serve(folder)), flush=True)
            for kind in options.types:
                file = Path(name) / f"{kind}.gguf"
                subprocess.run(
                    [PROGRAM, "convert", folder, file, "--type", kind], check=True, capture_output=True
                )
                print(f"  {kind}: {generate(file, SHORT)[1]:.0f}", flush=True)
            if not options.no_peer:
                print(f"  transformers: {peer(folder):.0f}", flush=True)


if __name__ == "__main__":
    main()
