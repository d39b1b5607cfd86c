"""Times one step of sapwood.Muon and of torch.optim.Muon, over all hidden matrices of a model.

python benchmarks/muon_step.py
"""

import argparse
import time
from statistics import median

import sapwood  # isort: skip  Its setting for huge pages must come before torch.

import torch
import transformers


def seconds(optimizer: torch.optim.Optimizer) -> float:
    started = time.perf_counter()
    optimizer.step()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=2, help="timed, after one to warm up")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    ours = sapwood.Muon(model)
    matrices = [weight for group in ours.param_groups if group["muon"] for weight in group["params"]]
    for weight in matrices:
        weight.grad = torch.randn_like(weight)
    theirs = torch.optim.Muon(matrices, lr=1e-5, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    rounds = [(seconds(ours), seconds(theirs)) for _ in range(options.steps + 1)]
    own, other = map(median, zip(*rounds[1:], strict=True))
    print(f"{len(matrices)} matrices: Sapwood {own:.2f} s, torch {other:.2f} s, a share of {own / other:.3f}")


if __name__ == "__main__":
    main()
