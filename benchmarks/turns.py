"""Times a step of an agent's episodes of 5 turns and of 50, apart from attention's own arithmetic.

    python benchmarks/turns.py [MODEL]

Each turn is a reply of 4 tokens and an observation of about 20, in 4 episodes of one task.
"""

import json
import sys
import tempfile
import time
import zlib

import sapwood
from sapwood.models.attention import blocks, pages, tiles
from sapwood.rollout.chat import Conversation

attention_seconds = 0.0


class Counting:
    def reset(self, task):
        self.said = ""

    def step(self, action):
        self.said += action["content"]
        return sapwood.Step(f"The meter now reads {zlib.crc32(self.said.encode()) % 9973}. Go on.")

    def outcome(self):
        return zlib.crc32(self.said.encode()) / 2**32


def timed(kernel):
    def call(*arguments, **options):
        global attention_seconds
        started = time.perf_counter()
        result = kernel(*arguments, **options)
        attention_seconds += time.perf_counter() - started
        return result

    return call


async def act_without_stopping(conversation, observation, act=Conversation.act):
    """A reply that reaches `max_tokens` would end its episode, and here every episode must go on."""
    turn, _ = await act(conversation, observation)
    return turn, None


class Measure(sapwood.Callback):
    def on_step_start(self, event):
        self.before = attention_seconds

    def on_step_end(self, event):
        self.line, self.attention = event.metrics, attention_seconds - self.before


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    Conversation.act = act_without_stopping
    blocks.partial_attention = pages.partial_attention = timed(blocks.partial_attention)
    blocks.partial_attention_backward = timed(blocks.partial_attention_backward)
    tiles.nn.functional.scaled_dot_product_attention = timed(tiles.nn.functional.scaled_dot_product_attention)
    rest = {}
    for turns, steps in ((5, 2), (50, 1)):  # The first step of all is a warm-up.
        rollout, measure = {"prompts": 1, "group_size": 4, "max_tokens": 4, "max_turns": turns}, Measure()
        with tempfile.TemporaryDirectory() as out:
            data = {"train": ["Read the meter."], "eval_fraction": 0}
            settings = {"model": model, "out": out, "steps": steps, "env": Counting, "data": data}
            sapwood.train(**settings, rollout=rollout, callbacks=[measure])
        line = measure.line
        rest[turns] = line["seconds"] - measure.attention
        shown = {key: line[key] for key in ("turns", "tokens_trained", "seconds", "seconds_sampling")}
        print(json.dumps(shown | {"seconds_attention": measure.attention}), flush=True)
    print(f"Apart from attention, 50 turns cost {rest[50] / rest[5]:.1f} times as much as 5.")


if __name__ == "__main__":
    main(*sys.argv[1:])
