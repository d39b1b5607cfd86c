"""Trains `support` with its environment, and again as a plain loop on the `openai` SDK, and compares them.

python benchmarks/agent_overhead.py [STEPS]
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import openai

import sapwood
from sapwood.envs.tools import Tool
from sapwood.recipes.support import Shop


def sdk_loop(task, model):
    """Plays as the environment does, and gives the model the same messages for errors."""
    shop = Shop()
    shop.reset(task)
    tools = {tool.name: tool for tool in map(Tool.of, shop.tools)}
    schemas = [tool.schema for tool in tools.values()]
    client = openai.OpenAI(base_url=model.base_url, api_key=model.api_key)
    messages = task.messages
    for _ in range(2):
        choice = client.chat.completions.create(model=model.name, messages=messages, tools=schemas).choices[0]
        messages.append(choice.message)
        for call in choice.message.tool_calls or ():
            name, arguments = call.function.name, json.loads(call.function.arguments)
            result = f"Error: there is no tool `{name}`. The tools are: {', '.join(tools)}"
            try:
                if name in tools:
                    result = tools[name].bind(arguments)().observation
            except ValueError as error:
                result = f"Error: ValueError: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if shop.closed or choice.finish_reason != "tool_calls":
            break
    return shop.outcome()


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def main(steps=3):
    seconds, episodes = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, settings in {"environment": {}, "agent": {"env": None, "agent": sdk_loop}}.items():
            out = Path(folder, name)
            data = {"eval": None, "eval_fraction": 0}
            sapwood.train("support", out=out, steps=steps, data=data, eval={"by": None}, **settings)
            seconds[name] = [line["seconds"] for line in read(out / "metrics.jsonl")]
            episodes[name] = [read(path) for path in sorted(out.glob("episodes/train-*"))]
    for step, pairs in enumerate(zip(*episodes.values(), strict=True), 1):
        ids = [[[turn["decisions"] for turn in episode["turns"]] for episode in run] for run in pairs]
        same = sum(one == other for one, other in zip(*ids, strict=True))
        print(f"Step {step}: {same} of {len(ids[0])} episodes have the same token ids.")
        for episode, one, other in zip(pairs[0], *ids, strict=True):
            if one != other and step == 1:
                print("  The environment's began:", json.dumps(episode["turns"][0]["action"]))
    for name, times in seconds.items():
        print(f"{name}: {median(times):.1f} s a step ({' '.join(f'{time:.1f}' for time in times)})")
    print(f"The agent takes {median(seconds['agent']) / median(seconds['environment']):.2f} times as long.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
