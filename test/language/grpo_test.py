"""GRPO's losses, gradients and weights against float64 PyTorch, on the answers that it sampled."""

import json
import subprocess

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

LENGTH, WIDTH, RATE = 12, 8, 0.3
MODEL = f"""
[model]\nsave_path=end.safetensors\n[optimizer]\ntype=sgd\nlearning_rate={RATE}
[tokens]\ntype=embedding\ninput_shape={LENGTH}\nin_dim=264\nout_dim={WIDTH}
[mix]\ntype=transformer_attention\ndisable_bias=true
[sum]\ntype=addition\ninput_layers=tokens,mix
[head]\ntype=token_head\nunit=264\nshared_from=tokens
[loss]\ntype=cross_tokens
"""
SHAPES = {
    "tokens:embedding": (264, WIDTH),
    "mix:qkv_weight": (WIDTH, 3 * WIDTH),
    "mix:output_weight": (WIDTH, WIDTH),
}


def log_probabilities(w, prompt, answer):
    x = w["tokens:embedding"][prompt + answer[:-1]]
    mixed = F.scaled_dot_product_attention(*(x @ w["mix:qkv_weight"])[None].chunk(3, -1), is_causal=True)[0]
    # The tokenizer has only 259 of the model's tokens.
    scores = (x + mixed @ w["mix:output_weight"]) @ w["tokens:embedding"][:259].T
    return (scores[len(prompt) - 1 :] / 0.8).log_softmax(-1)[range(len(answer)), answer]


@pytest.mark.parametrize(("passes", "penalty", "batches"), [(1, 0, 1), (3, 0.5, 2)])
def test_three_rounds(trestle, engine, passes, penalty, batches, request):
    if engine == "opencl":
        request.getfixturevalue("slow")
    torch.manual_seed(0)
    start = {name: torch.randn(shape) / 2 for name, shape in SHAPES.items()}
    save_file(start, trestle.folder / "start.safetensors")
    (trestle.folder / "m.ini").write_text(MODEL)
    settings = [f"engine={engine}", f"batch_size={12 // batches}", f"accumulate_batches={batches}"]
    command = [trestle.path.parent / "test/language/grpo_run", "m.ini", str(passes), str(penalty)]
    command += [f"model.{setting}" for setting in settings]
    result = subprocess.run(command, cwd=trestle.folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(lines) == 3 * 13

    w = {name: values.double().requires_grad_() for name, values in start.items()}
    reference = {name: values.double() for name, values in start.items()}
    optimizer, clipped = torch.optim.SGD(w.values(), RATE), 0
    for first in range(0, len(lines), 13):
        *answers, figures = lines[first : first + 13]
        assert len({len(answer) for _, _, answer in answers}) > 1
        rewards = torch.tensor([reward for reward, _, _ in answers]).double().view(-1, 4)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-12)
        advantages = advantages.flatten().repeat_interleave(torch.tensor([len(a) for _, _, a in answers]))

        def under(weights, answers=answers):
            return torch.cat([log_probabilities(weights, prompt, answer) for _, prompt, answer in answers])

        sampled, anchor = under(w).detach(), under(reference)
        for _ in range(passes):
            now = under(w)
            ratio = (now - sampled).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(0.9, 1.1) * advantages)
            clipped += (gain != ratio * advantages).sum()
            loss = (penalty * ((anchor - now).exp() - (anchor - now) - 1) - gain).mean()
            optimizer.zero_grad()
            loss.backward()
            norm = torch.cat([weight.grad.flatten() for weight in w.values()]).norm()
            optimizer.step()
        assert figures == pytest.approx([loss.item(), norm.item()], rel=1e-3, abs=1e-5)
    assert (clipped > 0) == (passes > 1)
    end = load_file(trestle.folder / "end.safetensors")
    for name, weight in w.items():
        torch.testing.assert_close(end[name].squeeze().double(), weight.detach(), atol=1e-4, rtol=0)
