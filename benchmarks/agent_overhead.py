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

HTTP_CLIENT = openai.DefaultHttpxClient()


def sdk_loop(task, model, http_client=None):
    """Plays as the environment does, and gives the model the same messages for errors."""
    shop = Shop()
    shop.reset(task)
    tools = {tool.name: tool for tool in map(Tool.of, shop.tools)}
    schemas = [tool.schema for tool in tools.values()]
    client = openai.OpenAI(base_url=model.base_url, api_key=model.api_key, http_client=http_client)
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


def sdk_loop_on_one_http_client(task, model):
    """A new HTTP client loads the system's certificates, which takes longer than all else in the agent."""
    return sdk_loop(task, model, HTTP_CLIENT)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def report_tokens(expected, found):
    """Runs part once a reply holds a call that cannot be read: only an environment can answer that."""
    for step, pair in enumerate(zip(expected, found, strict=True), 1):
        ids = [[[turn["decisions"] for turn in episode["turns"]] for episode in run] for run in pair]
        differing = [episode for episode, one, other in zip(pair[0], *ids, strict=True) if one != other]
        calls = [episode["turns"][0]["action"].get("tool_calls", ()) for episode in differing]
        unreadable = sum(any("error" in call for call in listed) for listed in calls)
        print(f"  Step {step}: {len(differing)} of {len(pair[0])} episodes have other token ids.")
        if differing:
            print(f"  {unreadable} of those began with a call that cannot be read.")
            return


def main(steps=3):
    agents = {"environment": None, "new client": sdk_loop, "shared client": sdk_loop_on_one_http_client}
    seconds, episodes = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, agent in agents.items():
            out, data = Path(folder, name), {"eval": None, "eval_fraction": 0}
            settings = {"env": None, "agent": agent} if agent else {}
            sapwood.train("support", out=out, steps=steps, data=data, eval={"by": None}, **settings)
            seconds[name] = [line["seconds"] for line in read(out / "metrics.jsonl")]
            episodes[name] = [read(path) for path in sorted(out.glob("episodes/train-*"))]
    for name, times in seconds.items():
        ratio = median(times) / median(seconds["environment"])
        steps = " ".join(f"{one:.1f}" for one in times)
        print(f"{name}: {median(times):.1f} s a step ({steps}), {ratio:.2f} times")
        if agents[name]:
            report_tokens(episodes["environment"], episodes[name])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
