"""Records for the recall environment, and quick runs of a memory policy on them."""

from pathlib import Path

from safetensors.torch import load_file

from support.runs import ANY_CHARACTER


def record(number):
    told = {"query": f"b is {number + 1}", "answer": "ok", "weight": 0}
    asked = [{"query": "a?", "answer": str(number)}, {"query": "and b?", "answer": str(number + 1)}]
    return {"query": f"a is {number}", "answer": "ok", "interactions": [told, *asked]}


def early_letters(completion):
    return sum(map(ord, str(completion))) % 7 / 7


def settings(model, out, /, **changes):
    usual = {
        "policy": "memory",
        "model": model,
        "out": out,
        "steps": 4,
        "device": "cpu",
        "env": "recall",
        "data": {"train": [record(number) for number in range(4)], "eval": [record(7), record(8)]},
        "rewards": ["recall", early_letters],
        "rollout": {"prompts": 2, "group_size": 2, "max_tokens": 12, "stop": ANY_CHARACTER},
        "algorithm": {"name": "ppo", "gae_over": "turns"},
        "optimizer": {"lr": 1e-2},
        "memory": {"slots": 4, "width": 16, "lr": 1e-2},
    }
    for key, value in changes.items():
        merge = isinstance(value, dict) and isinstance(usual.get(key), dict) and key != "algorithm"
        usual[key] = usual[key] | value if merge else value
    return {key: value for key, value in usual.items() if value is not None}


def exported(run):
    folder = Path(run) / "model"
    return load_file(folder / "model.safetensors") | load_file(folder / "memory.safetensors")
