"""Inner sinusoid tasks, batched and one at a time: python benchmarks/optimizer_speed.py"""

import asyncio
import time

import torch

from sapwood import Task
from sapwood.features.optimizer.baselines import pose
from sapwood.features.optimizer.env import OptimizerEnv
from sapwood.features.optimizer.inner import descend, train
from sapwood.features.optimizer.tasks import MAX_STEPS, numbered

ACTION = {"lr_scale": 0.1, "momentum_coef": 0.9, "grad_clip_threshold": 1.0, "weight_decay_this_step": 0.0}
# A threshold out of reach, so that every task takes all its steps.
SPECS = [numbered("sinusoid", n).model_copy(update={"threshold": 1e-9}) for n in range(128)]
PROBLEMS = [pose(spec, seed) for seed, spec in enumerate(SPECS)]


def inner(problems):
    return [one.losses for one in train(problems, descend, lambda _: tuple(ACTION.values()))]


async def episode(seed):
    env = OptimizerEnv()
    first = await env.reset(Task("", "", columns={"task_spec": vars(SPECS[seed])}, seed=seed))
    return [first["loss"]] + [(await env.step(ACTION)).observation["loss"] for _ in range(MAX_STEPS)]


async def in_turn():
    return [await episode(seed) for seed in range(len(SPECS))]


async def together():
    return await asyncio.gather(*map(episode, range(len(SPECS))))


def in_torch(problem):
    """The usual loop, for scale. Its rounding differs, so only its speed is used."""
    width = problem.spec.hidden
    model = torch.nn.Sequential(torch.nn.Linear(1, width), torch.nn.ReLU(), torch.nn.Linear(width, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    validation, losses = torch.tensor(problem.validation), []
    for batch in torch.tensor(problem.batches[:MAX_STEPS]):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch[:, :1]), batch[:, 2:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        with torch.no_grad():
            losses.append(torch.nn.functional.mse_loss(model(validation[:, :1]), validation[:, 2:]).item())
    return losses


def main():
    torch.set_num_threads(1)
    ways = {
        "inner tasks, one at a time": lambda: [inner([problem])[0] for problem in PROBLEMS],
        "inner tasks, batched": lambda: inner(PROBLEMS),
        "episodes, one at a time": lambda: asyncio.run(in_turn()),
        "episodes, together": lambda: asyncio.run(together()),
        "a torch loop, one at a time": lambda: [in_torch(problem) for problem in PROBLEMS[:16]],
    }
    rates, results = {name: [] for name in ways}, {}
    for _ in range(5):
        for name, way in ways.items():
            started = time.process_time()
            results[name] = way()
            rates[name].append(len(results[name]) * MAX_STEPS / (time.process_time() - started))
    for name, own in rates.items():
        same = "; the same losses, bit for bit" * (results[name] == results["inner tasks, one at a time"])
        print(f"{name:30}{sorted(own)[2]:9,.0f} steps a CPU second (median of 5){same}")


if __name__ == "__main__":
    main()
