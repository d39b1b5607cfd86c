"""Checks that two checkouts of Sapwood train the same weights and log the same metrics, bit for bit.

    git worktree add /tmp/before HEAD~1
    python benchmarks/same_runs.py /tmp/before .

Each checkout makes the same tiny runs in a process of its own. Timings are left out of the comparison.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

TESTS = Path(__file__).parents[1] / "tests"
CODE = '''
def uneven(completion):
    return sum(map(ord, str(completion))) % 7 / 7

def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b

def rewrite(question, rounds):
    return "one"
'''


def recipes(folder):
    """Returns the settings of each run, by name."""
    (folder / "mine.py").write_text(CODE)
    (folder / "corpus.jsonl").write_text('{"id": "0", "text": "one two"}\n{"id": "1", "text": "pears"}\n')
    uneven = {f"{folder}/mine.py:uneven": 1.0}
    rollout = {"prompts": 2, "group_size": 4, "max_tokens": 6}
    usual = {"model": f"{folder}/causal", "steps": 3, "device": "cpu", "optimizer": {"lr": 1e-2}}

    def rows(**columns):
        made = [{"prompt": f"task {number}", **columns} for number in range(10)]
        return {"train": made[:7], "eval": made[7:]}

    sampled = usual | {"data": rows(), "rewards": uneven, "rollout": rollout}
    call = '<add>{"a": 1, "b": 2}</add>'
    searches = ["<search>pears</search>", "<answer>two</answer>"]
    told = {"query": "a is 1", "answer": "ok", "interactions": [{"query": "a?", "answer": "1"}]}

    def imitate_then_sample(**algorithm):
        """A random model calls nothing, so it first learns to, from the rows' demonstrations."""
        imitate = {"name": "sft", "min_reward": -9.0}
        return [
            {"steps": 60, "algorithm": imitate, "optimizer": {"lr": 5e-3}},
            {"steps": 3, "algorithm": algorithm, "optimizer": {"lr": 1e-4}},
        ]

    agent = sampled | {"rollout": rollout | {"max_tokens": 40, "max_turns": 3}}
    del agent["steps"], agent["optimizer"]
    return {
        **{
            name: sampled | {"algorithm": {"name": name, "epochs": 2}}
            for name in ("grpo", "dapo", "dr_grpo", "gspo", "cispo")
        },
        "lora_muon_kl": sampled
        | {
            "lora": {"rank": 2},
            "optimizer": {"name": "muon", "lr": 1e-2},
            "algorithm": {"kl": 0.1, "entropy": 0.01},
        },
        "ppo": sampled | {"algorithm": {"name": "ppo"}},
        "dpo_on_rollouts": sampled | {"algorithm": {"name": "dpo"}},
        "dpo": usual | {"data": rows(chosen="ab", rejected="cd"), "algorithm": {"name": "dpo"}},
        "sft": usual | {"data": rows(completion="ab"), "algorithm": {"name": "sft"}},
        "tools": agent
        | {
            "data": rows(demonstration=[call, "3"]),
            "tools": [f"{folder}/mine.py:add"],
            "stages": imitate_then_sample(),
        },
        "search": agent
        | {
            "env": "search",
            "env_options": {"corpus": f"{folder}/corpus.jsonl"},
            "data": rows(answer="two", gold_ids=["0"], demonstration=searches),
            "rewards": {"search": 1.0, **uneven},
            "teacher": {"function": f"{folder}/mine.py:rewrite"},
            "stages": imitate_then_sample(credit="turns", imitation=0.1),
        },
        "memory": usual
        | {
            "policy": "memory",
            "env": "recall",
            "data": {
                "train": [told | {"query": f"a is {n}"} for n in range(4)],
                "eval": [told | {"query": "b"}],
            },
            "rewards": {"recall": 1.0, **uneven},
            "rollout": rollout,
            "algorithm": {"name": "ppo", "gae_over": "turns"},
            "memory": {"slots": 4, "width": 16, "reset_probability": 0.5},
        },
        "diffusion": sampled
        | {"policy": "diffusion", "model": f"{folder}/masked", "rollout": rollout | {"max_tokens": 8}},
        "optimizer": {
            "recipe": "optimizer",
            "steps": 2,
            "rollout": {"prompts": 2},
            "data": {"eval_limit": 2},
        },
        "two_learners": sampled | {"cluster": {"learners": 2}},
    }


def train_all(folder, label):
    import sapwood

    for name, settings in json.loads((folder / "recipes.json").read_text()).items():
        sapwood.train(**settings, out=folder / label / name)


def records(run):
    """Returns a run's metrics, held-out rewards, episodes and exported weights."""

    def lines(path):
        return [json.loads(line) for line in path.read_text().splitlines()]

    metrics = lines(run / "metrics.jsonl")
    assert any(line["optimizer_steps"] for line in metrics), f"{run} made no update"
    return {
        "metrics": [{key: value for key, value in line.items() if "seconds" not in key} for line in metrics],
        "evals": [(line["basis"], line["rewards"]) for line in lines(run / "evals.jsonl")],
        "episodes": {path.name: lines(path) for path in run.glob("episodes/*")},
        "weights": {
            (path.name, name): weight.tobytes()
            for path in run.glob("model/*.safetensors")
            for name, weight in load_file(path).items()
        },
    }


def compare(before, after):
    sys.path.insert(0, str(TESTS))
    from support import masked, tiny

    folder = Path(tempfile.mkdtemp(prefix="same-runs-"))
    tiny.save_model(folder / "causal", "llama")
    masked.save_model(folder / "masked")
    settings = recipes(folder)
    (folder / "recipes.json").write_text(json.dumps(settings))
    for label, checkout in (("before", before), ("after", after)):
        environment = os.environ | {
            "PYTHONPATH": str(Path(checkout, "src").absolute()),
            "OMP_NUM_THREADS": "1",
        }
        with (folder / f"{label}.log").open("w") as log:
            command = [sys.executable, __file__, "--train", folder, label]
            subprocess.run(command, env=environment, stdout=log, stderr=log, check=True, timeout=1800)
    all_same = True
    for name in settings:
        one, other = records(folder / "before" / name), records(folder / "after" / name)
        differing = [kind for kind in one if not one[kind] or one[kind] != other[kind]]
        print(f"{name:16} {'differs in ' + ', '.join(differing) if differing else 'is the same'}")
        all_same &= not differing
    print(f"The runs are in {folder}")
    return all_same


if __name__ == "__main__":
    if sys.argv[1] == "--train":
        train_all(Path(sys.argv[2]), sys.argv[3])
    else:
        sys.exit(0 if compare(*sys.argv[1:]) else 1)
