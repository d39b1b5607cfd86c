"""What a turn costs with a memory, and with the whole history: python benchmarks/memory_turns.py RUN

Both use the run's exported model and write replies of one length. The history is read by plain transformers,
once from its start and once with the earlier turns in a cache.
"""

import argparse
import copy
import time
from pathlib import Path
from statistics import median

import torch
import transformers

import sapwood
from sapwood.recipes.memory import FACTS, PLACES, THINGS
from sapwood.utils.hardware import choose_dtype

TURNS, SHOWN, REPEATS = 100, (1, 10, 50, 100), 5


def seconds(work, before=lambda: None):
    times = []
    for _ in range(REPEATS):
        before()
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    folder = parser.parse_args().run / "model"
    chat, tokenizer = (
        sapwood.MemoryChat(folder, device="cpu"),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.to(choose_dtype("auto", model.device, model.config.hidden_size))
    history, question, saved = [], f"Where is the {THINGS[0]}?", folder.parent / ".memory"
    print("| Turn | Tokens of history | Of the reply | Memory, ms | Rereading, ms | With a cache, ms |")
    for turn in range(1, TURNS + 1):
        if turn in SHOWN:
            chat.save(saved)
            length = len(tokenizer.encode(chat.reply(question), add_special_tokens=False)) + 1
            ours = seconds(lambda: chat.reply(question), lambda: chat.restore(saved))
            chat.restore(saved)
            saved.unlink()
            print(
                f"| {turn} |", " | ".join(rereading(model, tokenizer, history, question, length, ours)), "|"
            )
        fact = FACTS[0].format(THINGS[turn % len(THINGS)], PLACES[turn % len(PLACES)])
        chat.tell(fact, "Noted.")
        history += [{"role": "user", "content": fact}, {"role": "assistant", "content": "Noted."}]


def rereading(model, tokenizer, history, question, length, ours):
    messages = [*history, {"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    known = len(tokenizer.apply_chat_template(history)["input_ids"]) if history else 1
    cache = model(ids[:, :known]).past_key_values

    def reply(**options):
        model.generate(ids, min_new_tokens=length, max_new_tokens=length, do_sample=False, **options)

    copies = [copy.deepcopy(cache) for _ in range(REPEATS)]
    cached = seconds(lambda: reply(past_key_values=copies.pop()))
    return [f"{known:,}", str(length), *(f"{1e3 * one:,.0f}" for one in (ours, seconds(reply), cached))]


if __name__ == "__main__":
    main()
