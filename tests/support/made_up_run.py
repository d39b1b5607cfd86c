"""Writes a run folder of format 1 with made-up numbers, for the viewer's tests and its benchmark."""

import json
import math
import random
import statistics


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def turn(observation, reply, tokens, version=0, rng=random):
    return {
        "observation": observation,
        "action": {"role": "assistant", "content": reply},
        "reward": 0.0,
        "decisions": [1000 + n for n in range(tokens)],
        "logprobs": [-(rng.random() ** 6) * 3 for _ in range(tokens)],
        "versions": [version] * tokens,
    }


def group(rng, step, index, size, skill):
    a, b = rng.randrange(12, 99), rng.randrange(12, 99)
    prompt = [
        {"role": "system", "content": "Use the calculator, then give the answer."},
        {"role": "user", "content": f"An orchard has {a} rows of {b} trees. How many trees are there?"},
    ]
    episodes = []
    for attempt in range(size):
        right, cut = rng.random() < skill, rng.random() < 0.15 * (1 - skill)
        sign, result = ("*", a * b) if right else ("+", a + b)
        call = f'<tool_call>{{"name": "calculator", "arguments": {{"text": "{a} {sign} {b}"}}}}</tool_call>'
        reply = "Let me check that again. " * 4 if cut else f"There are {result} trees."
        tool = [{"role": "tool", "content": str(result)}]
        parts = {"math": float(right and not cut), "brevity": 0.0 if cut else 1.0}
        episodes.append(
            {
                "step": step,
                "group": index,
                "attempt": attempt,
                "task": f"train.jsonl line {a}",
                "answer": a * b,
                "reward": parts["math"] + 0.1 * parts["brevity"],
                "parts": parts,
                "notes": {},
                "trained": True,
                "stop": "length" if cut else "stop",
                "length": 64 if cut else 33,
                "turns": [
                    turn(prompt, call, 24, step - 1, rng),
                    turn(tool, reply, 40 if cut else 9, step - 1, rng),
                ],
                "last_observation": None,
            }
        )
    mean = statistics.fmean(episode["reward"] for episode in episodes)
    return [{**episode, "advantage": round(episode["reward"] - mean, 9)} for episode in episodes]


def metrics_line(rng, step, skill, episodes):
    def mean(read):
        return statistics.fmean(map(read, episodes))

    def near(value):
        return value * rng.uniform(0.8, 1.2)

    seconds = {
        "sampling": near(3),
        "tools": near(0.3),
        "rewards": near(0.2),
        "update": near(2),
        "idle": near(3.4),
    }
    stops = [episode["stop"] for episode in episodes]
    tokens = sum(episode["length"] for episode in episodes)
    return {
        **{
            "step": step,
            "stage": 0,
            "skipped": None,
            "episodes": len(episodes),
            "unscored": 0,
            "staleness": 0,
        },
        "reward": mean(lambda episode: episode["reward"]),
        "parts": {
            name: mean(lambda episode, name=name: episode["parts"][name]) for name in ("math", "brevity")
        },
        "length": tokens / len(episodes),
        "stops": {stop: stops.count(stop) for stop in sorted(set(stops))},
        **{
            "reward_std": near(0.4),
            "entropy": near(1.2 - skill),
            "kl": near(skill / 20),
            "signal": near(0.8),
        },
        **{
            "loss": near(0.1),
            "grad_norm": near(1),
            "lr": 3e-4,
            "clip_share": near(0.01),
            "logprob_gap": near(2e-5),
        },
        **{
            "tokens_sampled": tokens,
            "tokens_trained": tokens + 200,
            "seconds": seconds["idle"] + seconds["update"],
        },
        **{f"seconds_{name}": value for name, value in seconds.items()},
    }


def write_run(path, steps=6, groups=2, size=4, seed=0, pace=3.0):
    rng = random.Random(seed)
    (path / "episodes").mkdir(parents=True)
    metrics, evals, ledger = [], [], []
    for step in range(steps + 1):
        skill = 0.95 - 0.7 * math.exp(-pace * step / steps)
        if step % math.ceil(steps / 8) == 0:
            interval = {"mean": skill, "low": skill - 0.06, "high": skill + 0.05}
            evals.append(
                {"step": step, "set": "held_out", **interval, "count": 200, "unscored": 0, "parts": {}}
            )
            tried = [
                {**group(rng, step, n, 1, skill)[0], "advantage": None, "trained": False} for n in range(3)
            ]
            write_jsonl(path / "episodes" / f"eval-{step:06d}-held_out.jsonl", tried)
        if step:
            episodes = [
                episode for index in range(groups) for episode in group(rng, step, index, size, skill)
            ]
            write_jsonl(path / "episodes" / f"train-{step:06d}.jsonl", episodes)
            metrics.append(metrics_line(rng, step, skill, episodes))
            for episode in episodes:
                entry = {"id": len(ledger) // 2 + 1, "what": "sampling"}
                ledger.append({"event": "reserve", **entry, "cost": {"sampled_tokens": 128}})
                ledger.append({"event": "settle", **entry, "cost": {"sampled_tokens": episode["length"]}})
    for name, lines in {"metrics": metrics, "evals": evals, "ledger": ledger}.items():
        write_jsonl(path / f"{name}.jsonl", lines)
    budget = {"sampled_tokens": 100 * steps * groups * size}
    manifest = {
        "format": 1,
        "model": {"name": "made-up", "sha256": "0" * 64},
        "budget": budget,
        "steps": steps,
    }
    (path / "manifest.json").write_text(json.dumps(manifest))
    (path / "summary.json").write_text(json.dumps({"status": "finished", "steps": steps}))
    (path / "recipe.toml").write_text(f"steps = {steps}\nseed = {seed}\n[rollout]\ngroup_size = {size}\n")
    return path


def episode(reply="Yes.", reward=1.0, prompt="Well?", **more):
    """One episode of one turn. `reply` is its text, or the fields of its message."""
    said = turn([{"role": "user", "content": prompt}], reply, 2)
    if isinstance(reply, dict):
        said["action"] = {"role": "assistant", **reply}
    record = {"group": 0, "attempt": 0, "task": "tasks.jsonl line 1", "reward": reward, "parts": {}}
    return record | {"notes": {}, "trained": True, "stop": "stop", "turns": [said]} | more


def write_eval(run, step, rewards, label="held_out", **more):
    """Adds an evaluation with these rewards, one for each task. A list is a task's samples."""
    tasks = [reward if isinstance(reward, list) else [reward] for reward in rewards]
    played = [
        episode(f"{label} {step} reply {index}", reward, f"Question {index}")
        | {"group": index, "attempt": attempt, "task": f"eval.jsonl line {index + 1}", "trained": False}
        for index, samples in enumerate(tasks)
        for attempt, reward in enumerate(samples)
    ]
    write_jsonl(run / "episodes" / f"eval-{step:06d}-{label}.jsonl", played)
    means = [None if None in samples else statistics.fmean(samples) for samples in tasks]
    scored = [mean for mean in means if mean is not None]
    line = {"step": step, "stage": 0, "set": "held_out", "mean": statistics.fmean(scored), "basis": "same"}
    line |= {"low": None, "high": None, "count": len(scored), "unscored": means.count(None), "rewards": means}
    with (run / "evals.jsonl").open("a") as file:
        file.write(json.dumps(line | more) + "\n")


def write_run_without_evals(path, steps=2):
    write_run(path, steps)
    for file in (path / "evals.jsonl", *path.glob("episodes/eval-*")):
        file.unlink()
    return path
