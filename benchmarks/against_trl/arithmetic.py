"""The arithmetic that a step cannot avoid, and the best rate at which this machine does such."""

import time

PASSES = 4  # one to sample, one to score, and two for the gradients
SECONDS_FOR_EACH_SHAPE = 1.5


def flops(job: dict, result: dict) -> list[float]:
    """Of each step's linear layers, on its distinct tokens. The head is needed only where one was sampled."""
    import torch
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(job["model"])
        model = transformers.AutoModelForCausalLM.from_config(config)
    head = model.get_output_embeddings().weight.numel()
    body = sum(one.weight.numel() for one in model.modules() if isinstance(one, torch.nn.Linear)) - head
    counts = zip(result["tokens_trained"], result["tokens_sampled"], strict=True)
    return [2 * PASSES * (body * distinct + head * min(sampled, distinct)) for distinct, sampled in counts]


def matrix_rate(device: str, precision: str) -> float:
    """Operations a second, in the fastest of many products of several sizes."""
    import torch

    best = 0.0
    for size in (512, 1024, 2048) if device == "cpu" else (2048, 4096, 8192):
        left, right, out = torch.randn(3, size, size, device=device, dtype=getattr(torch, precision))
        end = time.perf_counter() + SECONDS_FOR_EACH_SHAPE
        while (started := time.perf_counter()) < end:
            for _ in range(4):
                torch.mm(left, right, out=out)
            out[0, 0].item()  # waits for a GPU
            best = max(best, 4 * 2 * size**3 / (time.perf_counter() - started))
    return best
