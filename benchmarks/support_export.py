"""Has the export of `sapwood train support` settle the held-out tickets with transformers alone.

    python benchmarks/support_export.py runs/support/model

Only the tickets and the shop come from Sapwood. The prompt, the decoding and the reading of calls do not.
"""

import copy
import json
import re
import sys
import tomllib
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sapwood import Task
from sapwood.recipes import support

RECIPE = tomllib.loads(Path(support.__file__).with_suffix(".toml").read_text())


def settle(row, reply_to):
    shop = support.Shop()
    shop.reset(Task("ticket", row["prompt"], columns=row))
    messages = [
        {"role": "system", "content": RECIPE["data"]["system"]},
        {"role": "user", "content": row["prompt"]},
    ]
    for _ in range(RECIPE["rollout"]["max_turns"]):
        reply, closed = reply_to(messages), False
        messages.append({"role": "assistant", "content": reply})
        for written in re.findall(r"<tool_call>(.*?)</tool_call>", reply, re.S):
            try:
                call = json.loads(written)
                arguments = call["arguments"]
                tool = {tool.__name__: tool for tool in shop.tools}[call["name"]]
                closed |= tool(**(json.loads(arguments) if isinstance(arguments, str) else arguments)).done
            except (ValueError, KeyError, TypeError) as error:
                messages.append({"role": "tool", "content": f"Error: {error}"})
        if closed or messages[-1]["role"] != "tool":
            break
    return shop.outcome()


def main(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tools = json.loads((Path(folder) / "tools.json").read_text())

    def encode(messages, prompt=True):
        return tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=prompt, return_tensors="pt", return_dict=True
        )

    # The system message and the tools are the same for every ticket, so their keys are computed once.
    opening = encode([{"role": "system", "content": RECIPE["data"]["system"]}], prompt=False)
    cache = model(**opening, use_cache=True, logits_to_keep=1).past_key_values

    def reply_to(messages):
        given, most = encode(messages), RECIPE["rollout"]["max_tokens"]
        ids = model.generate(
            **given, past_key_values=copy.deepcopy(cache), max_new_tokens=most, do_sample=False
        )
        return tokenizer.decode(ids[0, given["input_ids"].shape[1] :], skip_special_tokens=True)

    scores = defaultdict(list)
    for row in support.held_out():
        scores[row["kind"]].append(settle(row, reply_to))
    for kind, own in scores.items():
        print(f"{kind}: {fmean(own):.3f}")
    print(f"all: {fmean(score for own in scores.values() for score in own):.3f}")


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1])
