"""The search agent on HotpotQA, beside its controls: python benchmarks/hotpotqa.py [CONTROL...]

Run it in a folder that is prepared as examples/hotpotqa/recipe.toml says. Finished runs there are reused. The
controls are `outcome`, `supervised` and `one_retrieval`, and each trains for as many seconds as the agent.
"""

import json
import sys
from pathlib import Path
from statistics import fmean

from scores import change, episodes
from search import StopAt, command, lines, seconds

import sapwood
from sapwood.config.reading import read_recipe
from sapwood.features.search.corpus import Corpus
from sapwood.features.search.index import Bm25Index
from sapwood.features.search.protocol import write_result
from sapwood.features.search.reward import answer_f1

RECIPE = read_recipe("recipe.toml")
NO_EVALUATION = {"eval": None, "eval_fraction": 0}
QUESTIONS = 300
TEST = lines(Path(), "hotpot_test.jsonl")[:QUESTIONS]


def write(name: str, rows: list[dict]) -> str:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def f1(name: str, target: Path | str, *arguments: object) -> list[float]:
    test = write("hotpot_scored.jsonl", TEST)
    found = episodes(
        target, Path("scores", name), f"data.eval={test}", f"data.eval_limit={QUESTIONS}", *arguments
    )
    parts = ("f1", "exact", "recall", "searches", "format")
    print(name, {part: round(fmean(one["parts"][f"search/{part}"] for one in found), 3) for part in parts})
    return [episode["parts"]["search/f1"] for episode in found]


def continue_differently(name: str, agent: Path, start: int) -> list[float]:
    """Trains with the outcome reward alone in place of the RL stage, or goes on with supervised training."""
    warm, _, rl = RECIPE.stages
    stage = {
        "outcome": rl
        | {
            "rewards": {"search": {"process": False}},
            "algorithm": rl["algorithm"] | {"imitation": 0},
            "teacher": "none",
            "steps": 2 * rl["steps"],
        },
        "supervised": warm | {"steps": 42},  # Its schedule ends at about the time limit.
    }[name]
    if not Path("start").exists():
        command("export", agent, "start", "--adapter", "--checkpoint", start)
    settings = {
        "stages": [stage | {"callbacks": [StopAt("seconds", seconds(agent, start))]}],
        "lora": {"adapter": "start", "rank": None},
    }
    run = sapwood.train("recipe.toml", out=f"runs/{name}", seed=2, data=NO_EVALUATION, **settings).path
    print(f"{name}: {len(lines(run, 'metrics.jsonl'))} steps, {seconds(run):.0f} s")
    return f1(name, "recipe.toml", f"model={run}", "lora=none")


def with_passages(index: Bm25Index, rows: list[dict], top_k: int) -> list[dict]:
    prompts = []
    for row in rows:
        passages = index.search(row["question"], top_k)
        result = write_result(passages, "result", RECIPE.env_options["passage_characters"])
        prompts.append({"prompt": f"{result}\n{row['question']}", "answer": row["answers"][0]})
    return prompts


def one_retrieval(agent: Path) -> dict[int, list[float]]:
    """Trains the model to answer from the question's best two passages, and scores it with one to three."""
    index = Bm25Index(Corpus(RECIPE.env_options["corpus"]))
    train = write("retrieved_train.jsonl", with_passages(index, lines(Path(), "hotpot_train.jsonl"), 2))
    run = sapwood.train(
        model=RECIPE.model,
        out="runs/one_retrieval",
        data={"train": train, "system": "Answer the question in a few words.", "eval_fraction": 0},
        rewards=["f1"],
        algorithm={"name": "sft"},
        steps=72,  # Its schedule ends at about the time limit.
        rollout={"prompts": 8, "max_tokens": 24},
        optimizer={"name": "muon", "lr": 3e-4, "schedule": "linear"},
        lora={"rank": RECIPE.lora.rank},
        update={"measure_kl": False, "pack_tokens": 1024},
        callbacks=[StopAt("seconds", seconds(agent))],
    ).path
    print(f"one_retrieval: {len(lines(run, 'metrics.jsonl'))} steps, {seconds(run):.0f} s")
    scores = {}
    for top_k in (1, 2, 3):
        test = write(f"retrieved_test_{top_k}.jsonl", with_passages(index, TEST, top_k))
        found = episodes(
            run, Path(f"scores/top_{top_k}"), f"data.eval={test}", f"data.eval_limit={QUESTIONS}"
        )
        replies = [episode["turns"][0]["action"]["content"] for episode in found]
        scores[top_k] = [
            answer_f1(reply, row["answers"][0]) for reply, row in zip(replies, TEST, strict=True)
        ]
    return scores


def main(controls: list[str]) -> None:
    agent = sapwood.train("recipe.toml", out="runs/agent", seed=1, data=NO_EVALUATION).path
    start = lines(agent, "stages.jsonl")[-2]["step"]
    before, after = f1("start of RL", agent, "--checkpoint", start), f1("agent", agent)
    print(
        f"RL: {change(before, after)}, in {seconds(agent, start):.0f} s of {seconds(agent):.0f}", flush=True
    )
    for name in controls:
        if name == "one_retrieval":
            for top_k, scores in one_retrieval(agent).items():
                print(f"{top_k} passages: F1 {fmean(scores):.3f}. The agent's lead: {change(scores, after)}")
        else:
            scores = continue_differently(name, agent, start)
            print(f"Change: {change(before, scores)}. The agent's lead: {change(scores, after)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
