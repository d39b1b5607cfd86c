"""A recipe that mixes single replies, an environment and an outside agent."""

import json
from pathlib import Path

from support.runs import write_recipe

CODE = """
import openai, sapwood

def letters(completion):
    return sum(c.isascii() and c.isalpha() for c in completion) / 6

def shifted(completion, shift):
    return shift + letters(completion)

class Game:
    def reset(self, task):
        pass

    def step(self, action):
        return sapwood.Step("Go on.", reward={"game": 100 + letters(action["content"])})

def agent(task, model):
    client = openai.OpenAI(base_url=model.base_url, api_key=model.api_key)
    reply = client.chat.completions.create(model=model.name, messages=task.messages)
    return 1000 + letters(reply.choices[0].message.content)
"""

MIX = """
[[mix]]
name = "plain"
weight = 2

[[mix]]
name = "shifted"
data = { train = "shifted.jsonl", system = "Mind the shift." }
rewards = { "mine.py:shifted" = 1.0 }
rollout.max_tokens = 3

[[mix]]
name = "game"
env = "mine.py:Game"
rewards = "none"
rollout.max_turns = 1

[[mix]]
name = "agent"
agent = "mine.py:agent"
rewards = "none"
"""

REWARD_FLOORS = {"plain": 0, "shifted": 10, "game": 100, "agent": 1000}


def write_mix(folder, model, extra=""):
    recipe, folder = write_recipe(folder, model), Path(folder)
    recipe.write_text(recipe.read_text().replace("prompts = 2", "prompts = 5") + MIX + extra)
    (folder / "mine.py").write_text(CODE)
    rows = [{"prompt": f"other {number}", "shift": 10} for number in range(12)]
    (folder / "shifted.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return recipe
