"""`LearnedOptimizer` in a plain loop, beside AdamW: python benchmarks/larger_model.py input.txt RUN...

The model is transformers' GPT-2 on characters, with over ten times the weights of any that the controllers
trained. They are given the training loss. Each optimizer starts from the same weights and sees the same
batches. AdamW has the betas that were tuned for the language tasks.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

import sapwood
from sapwood.features.optimizer.baselines import SETTINGS

CONTEXT, BATCH, SHOWN_STEPS = 32, 32, (100, 300)
RATES = (3e-4, 1e-3, 3e-3)


def windows(ids: torch.Tensor, count: int) -> torch.Tensor:
    return ids.unfold(0, CONTEXT, 1)[torch.randint(len(ids) - CONTEXT, (count,))]


def validation_losses(text: str, make_optimizer: Callable[..., torch.optim.Optimizer]) -> list[float]:
    torch.manual_seed(0)
    alphabet = {character: number for number, character in enumerate(sorted(set(text)))}
    training, validation = torch.tensor([alphabet[character] for character in text]).split(
        len(text) * 4 // 5
    )[:2]
    shape = {"vocab_size": len(alphabet), "n_positions": CONTEXT, "n_embd": 96, "n_layer": 3, "n_head": 4}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**shape, **no_dropout, bos_token_id=None, eos_token_id=None)
    )
    optimizer, held_out, losses = make_optimizer(model.parameters()), windows(validation, 256), []

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        batch = windows(training, BATCH)
        loss = model(batch, labels=batch).loss
        loss.backward()
        return loss.detach()

    for step in range(1, SHOWN_STEPS[-1] + 1):
        optimizer.step(closure)
        if step in SHOWN_STEPS:
            with torch.no_grad():
                losses.append(round(model(held_out, labels=held_out).loss.item(), 3))
    return losses


def main(text: str, *runs: str) -> None:
    betas = SETTINGS["slm"]["AdamW"][1:3]
    optimizers = {f"AdamW at {rate}": partial(torch.optim.AdamW, lr=rate, betas=betas) for rate in RATES}
    optimizers |= {run: partial(sapwood.LearnedOptimizer, controller=run) for run in runs}
    print(f"Validation loss after {SHOWN_STEPS} steps:")
    for name, make_optimizer in optimizers.items():
        print(name, validation_losses(Path(text).read_text(), make_optimizer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
