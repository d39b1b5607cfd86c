"""The search agent's judge and teacher against a real server: python benchmarks/served_judge.py MODEL [TASKS]

Run it in the folder of benchmarks/hotpotqa.py, after that script. It serves MODEL with `sapwood chat --port`,
and trains the agent for one more step with that server as its judge and its teacher.
"""

import re
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import mkdtemp

from search import lines

import sapwood
from sapwood.config.reading import read_recipe

START_SECONDS = 300
SMALL_CACHE = "rollout.cache_tokens=8192"  # By default, the server may take half of the memory.


def wait_until_listening(port: int) -> None:
    for _ in range(START_SECONDS):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(1)
    raise TimeoutError("the server did not start")


def train(url: str, model: str, tasks: int) -> sapwood.Run:
    served = {"url": url, "model": model, "timeout": 600, "max_tokens": 64}
    stage = read_recipe("recipe.toml").stages[-1] | {
        "steps": 1,
        "rollout": {"prompts": tasks, "group_size": 2, "temperature": 0.8},
        "rewards": {"search": {"judge": served | {"reason": False}}},
    }
    return sapwood.train(
        "recipe.toml",
        out=mkdtemp(prefix="judged-", dir="runs"),
        model="runs/agent",
        data={"eval": None, "eval_fraction": 0},
        teacher=served | {"function": None},
        stages=[stage],
    )


def verdicts(run: Path) -> Counter:
    """Counts the distinct novel rounds by the judge's verdict, and by whether they found new gold."""
    rows, found = lines(Path(), "hotpot_train.jsonl"), {}
    for episode in lines(run, "episodes/train-000001.jsonl"):
        missing, queries = set(rows[int(episode["task"].split()[-1]) - 1]["gold_ids"]), ()
        for search in episode["trace"]["rounds"]:
            verdict = episode["turns"][search["turn"]]["verdict"]
            queries += (search["query"],)
            if verdict["novel"]:
                found[episode["task"], queries] = (verdict["useful"], bool(missing & set(search["ids"])))
            missing -= set(search["ids"])
    return Counter(found.values())


def main(model: str, tasks: str = "16") -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = [sys.executable, "-m", "sapwood", "chat", model, "--port", str(port), SMALL_CACHE]
    server = subprocess.Popen(serve, stdout=subprocess.PIPE, text=True)
    try:
        wait_until_listening(port)
        run = train(f"http://127.0.0.1:{port}/v1", model, int(tasks))
    finally:
        server.terminate()
        printed = server.communicate(timeout=60)[0]
    if "Replies:" not in printed:
        raise RuntimeError(f"the server died, with status {server.returncode}")
    replies, *tokens = map(int, re.findall(r"\d+", printed.partition("Replies:")[2]))
    spent = run.summary["spent"]
    for unit, counted in (("requests", replies), ("tokens", sum(tokens))):
        judge, teacher = spent.get(f"judge_{unit}", 0), spent.get(f"teacher_{unit}", 0)
        print(f"{unit}: the server counted {counted}, and the ledger {judge} + {teacher} = {judge + teacher}")
    for (verdict, is_gold), count in verdicts(run.path).items():
        print(f"Useful by the judge: {verdict}. By gold_ids: {is_gold}. Rounds: {count}")
    (step,) = lines(run.path, "metrics.jsonl")
    print({key: step.get(key, 0) for key in ("unscored", "branches", "teacher_failures")})


if __name__ == "__main__":
    main(*sys.argv[1:])
