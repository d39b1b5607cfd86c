"""The `optimizer` recipe against tuned baselines: python benchmarks/optimizer.py --text input.txt

It tunes each baseline on the training tasks, trains one controller for each seed, and scores all of them on
the held-out tasks, with the same batches and the same rule for stopping. Finished runs in --out are reused.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np

import sapwood
from sapwood.config.reading import read_recipe
from sapwood.features.optimizer.baselines import pose
from sapwood.features.optimizer.controller import mean_outputs, read_controller
from sapwood.features.optimizer.controls import Controls
from sapwood.features.optimizer.inner import Trajectory, adam, advance, descend, train
from sapwood.features.optimizer.tasks import HELD_OUT, MAX_STEPS, TRAINING, numbered


def decaying(step, rate, friction, clip, decay, hold, fall):
    """The rate holds for some steps, then falls along a cosine, by a factor of up to 1 + `fall`."""
    progress = max(step - hold, 0) / max(MAX_STEPS - hold, 1)
    factor = (1 + fall * (1 + math.cos(math.pi * progress)) / 2) / (1 + fall)
    return min(rate, 1) * factor, max(1 - friction, 0), clip, decay


def betas(friction1, friction2):
    return max(1 - friction1, 0), max(1 - friction2, 0)


# Each has its rule, its settings at a step, and where the search starts for each family.
BASELINES = {
    "Adam, rate tuned": (adam, lambda _, rate: (rate, 0.9, 0.999, 0), [0.05], [0.01]),
    "Adam, rate and betas tuned": (adam, lambda _, r, a, b: (r, *betas(a, b), 0), [0.06, 0.3, 0.03], None),
    "AdamW, all tuned": (
        adam,
        lambda _, rate, a, b, decay: (rate, *betas(a, b), decay),
        [0.06, 0.3, 0.03, 0.01],
        [0.01, 0.2, 0.02, 0.03],
    ),
    "SGD with momentum": (descend, lambda _, r, a: (min(r, 1), max(1 - a, 0), 0, 0), [0.1, 0.1], [0.2, 0.15]),
    "Best constant action": (
        descend,
        lambda _, rate, friction, clip, decay: (min(rate, 1), max(1 - friction, 0), clip, decay),
        [0.3, 0.2, 1.5, 1e-4],
        [0.4, 0.2, 1.0, 1e-4],
    ),
    "Decay schedule": (descend, decaying, [0.4, 0.2, 1.5, 1e-4, 10, 3], None),
}


def tune(cost, start, trials):
    """A seeded local search on a log scale, whose steps shrink."""
    generator, best, lowest = np.random.default_rng(0), np.array(start, float), cost(start)
    for trial in range(trials):
        moves = generator.normal(0, 0.6 - 0.45 * trial / trials, len(best))
        moves[generator.permutation(len(best))[2:]] = 0
        tried = np.array([float(f"{value:.3g}") for value in best * np.exp(moves)])
        if (found := cost(tried)) < lowest:
            best, lowest = tried, found
    return best.tolist()


def steps(trajectories):
    return np.array([one.measures()["steps_to_threshold"] for one in trajectories], float)


def run(name, problems, values, limit=MAX_STEPS):
    rule, settings = BASELINES[name][:2]
    return train(problems, rule, lambda step: settings(step, *values), limit)


def tune_sinusoid():
    problems = [pose(numbered("sinusoid", task), 8 * task + seed) for task in TRAINING for seed in range(8)]
    return {
        name: tune(
            lambda values, name=name: steps(run(name, problems, values)).mean(), start, 15 * len(start)
        )
        for name, (_, _, start, _) in BASELINES.items()
    }


def tune_language(text):
    """By the loss after 60 steps, since the thresholds are themselves taken from tuned AdamW."""
    specs = [numbered("slm", task).model_copy(update={"threshold": 0.0}) for task in TRAINING[:5]]
    problems = [pose(spec, seed, text) for seed, spec in enumerate(specs)]

    def cost(name):
        return lambda values: np.mean([min(one.losses) for one in run(name, problems, values, 60)])

    starts = {name: start for name, (_, _, _, start) in BASELINES.items() if start}
    return {name: tune(cost(name), start, 4 * len(start)) for name, start in starts.items()}


def steer(weights, problems):
    """The controller's likeliest action at each step, as in an evaluation."""
    episodes = [(Trajectory(problem), Controls()) for problem in problems]
    while going := [(one, controls) for one, controls in episodes if not one.done]:
        features = [controls.read(one.losses[-1], one.grad_norm, one.signals()) for one, controls in going]
        outputs = mean_outputs(weights, np.array(features, np.float32)).tolist()
        actions = [tuple(own.act(row).values()) for (_, own), row in zip(going, outputs, strict=True)]
        advance([one for one, _ in going], actions, descend)
    return [one for one, _ in episodes]


def print_table(problems, tasks, tuned, controllers):
    results = {name: run(name, problems, values) for name, values in tuned.items()}
    own = {name: steer(read_controller(path), problems) for name, path in controllers.items()}
    ours = np.mean([steps(one).reshape(tasks, -1).mean(1) for one in own.values()], 0)
    resamples = np.random.default_rng(0).integers(tasks, size=(2000, tasks))
    print("| Optimizer | Steps | Solved | Final loss, median | Steps that the controllers save (95%) |")
    print("|---|---|---|---|---|")
    for name, trajectories in (results | own).items():
        theirs, saving = steps(trajectories).reshape(tasks, -1).mean(1), ""
        if name in results:
            low, high = np.quantile(1 - ours[resamples].mean(1) / theirs[resamples].mean(1), [0.025, 0.975])
            saving = f"{1 - ours.mean() / theirs.mean():.1%} ({low:.1%} to {high:.1%})"
        solved = np.mean([one.solved for one in trajectories])
        final = np.median([one.losses[-1] for one in trajectories])
        print(f"| {name} | {theirs.mean():.1f} | {solved:.0%} | {final:.3f} | {saving} |", flush=True)


def kept(path, compute):
    if not path.exists():
        path.write_text(json.dumps(compute(), indent=1))
    print(f"\n{path.name}: {json.loads(path.read_text())}\n", flush=True)
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="for the language family; without it, that table is left out")
    parser.add_argument("--out", type=Path, default=Path("runs/optimizer-benchmark"))
    parser.add_argument("--seeds", type=int, default=3, help="0 only tunes the baselines")
    parser.add_argument(
        "--made-up", action="store_true", help="trains on the recipe's own text, not on --text"
    )
    arguments = parser.parse_args()
    out, text = arguments.out, arguments.text
    out.mkdir(parents=True, exist_ok=True)
    sinusoid = kept(out / "tuned-sinusoid.json", tune_sinusoid)
    language = text and kept(out / f"tuned-{Path(text).stem}.json", lambda: tune_language(text))
    controllers, name, options = {}, "made-up", read_recipe("optimizer").env_options
    if text and not arguments.made_up:
        name, options = Path(text).stem, options | {"text": text}
    for seed in range(arguments.seeds):
        started, cpu = time.perf_counter(), time.process_time()
        trained = sapwood.train("optimizer", seed=seed, out=out / f"{name}-{seed}", env_options=options)
        controllers[f"Controller, seed {seed}"] = trained.model_path
        print(f"seed {seed}: {time.perf_counter() - started:.0f} s, {time.process_time() - cpu:.0f} s of CPU")
    if controllers:
        problems = [pose(numbered("sinusoid", n), 10 * n + seed) for n in HELD_OUT for seed in range(10)]
        print_table(problems, len(HELD_OUT), sinusoid, controllers)
    if controllers and text:
        print("\nLanguage tasks on the second half of that text, which the controllers never saw:")
        print_table([pose(numbered("slm", n), n, text) for n in HELD_OUT[:50]], 50, language, controllers)


if __name__ == "__main__":
    main()
