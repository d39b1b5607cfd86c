"""Scores an example agent on the held-out tickets against `sapwood chat RUN --port`.

python benchmarks/agent_served.py RUN examples/agents/with_agents_sdk.py:run
"""

import asyncio
import inspect
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from types import SimpleNamespace

import sapwood
from sapwood.recipes.support import held_out
from sapwood.utils.usercode import load_object


def main(run, reference):
    agent = load_object(reference)
    from shop import settled  # It lies beside the agent.

    def score(row):
        answer = agent(sapwood.Task("a ticket", row["prompt"]), model)
        answer = asyncio.run(answer) if inspect.isawaitable(answer) else answer
        return settled(answer, row["change"], row["order"])

    command = [sys.executable, "-m", "sapwood", "chat", run, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            model = SimpleNamespace(base_url=url, api_key="any", name="trained")
            rows, by_kind = list(held_out()), defaultdict(list)
            with ThreadPoolExecutor(32) as pool:
                for row, value in zip(rows, pool.map(score, rows), strict=True):
                    by_kind["all"].append(value)
                    by_kind[row["kind"]].append(value)
        finally:
            server.terminate()
    for kind, values in by_kind.items():
        print(f"{kind}: {fmean(values):.3f} of {len(values)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
