"""The recipe `memory` beside its controls: python benchmarks/memory.py

The supervised control starts where the last stage did, on its data, and stops after as many seconds.
Finished runs in --out are reused.
"""

import argparse
import time
from pathlib import Path
from statistics import fmean

from search import StopAt, command, lines, seconds

import sapwood
from sapwood.recipes import memory


def last(run, stage):
    return {line["set"]: line["mean"] for line in lines(run, "evals.jsonl") if line["stage"] == stage}


def recall(run, records, scratch):
    """With each conversation's own memory, with none, and with that of the conversation before."""
    chat, right = sapwood.MemoryChat(run, device="cpu"), {"own": [], "zeroed": [], "swapped": []}
    for number, record in enumerate(records):
        chat.reset()
        for told in [record, *record["interactions"][:-1]]:
            chat.tell(told["query"])
        chat.save(scratch / str(number))
    for number, record in enumerate(records):
        for name, source in (("own", number), ("zeroed", None), ("swapped", (number - 1) % len(records))):
            chat.reset() if source is None else chat.restore(scratch / str(source))
            asked = record["interactions"][-1]
            right[name].append(chat.reply(asked["query"]) == asked["answer"])
    return {name: fmean(own) for name, own in right.items()}


def measure(out, seed):
    started = time.perf_counter()
    run = sapwood.train("memory", out=out / "recipe", seed=seed)
    print(f"seed {seed}: {time.perf_counter() - started:.0f} s")
    for number, stage in enumerate(run.summary["stages"]):
        print(f"  {stage['name']}, {stage['steps']} steps: {stage['eval']}, {last(run.path, number)}")
    (scratch := out / "memories").mkdir(exist_ok=True)
    for between in (2, 8):
        print(f"  after {between}: {recall(run.path, list(getattr(memory, f'after_{between}')()), scratch)}")
    start = lines(run.path, "stages.jsonl")[-2]["step"]
    if not (out / "start").exists():
        command("export", run.path, out / "start", "--checkpoint", start)
    limit = seconds(run.path, start)
    stage = {
        "steps": 10_000,
        "data": {"train": f"{memory.__file__}:long", "eval": f"{memory.__file__}:held_out_long"},
        "algorithm": {"name": "sft"},
        "optimizer": {"lr": 1e-3},
        "callbacks": [StopAt("seconds", limit)],
    }
    control = sapwood.train(
        "memory", out=out / "supervised", model=out / "start", algorithm=None, critic=None, stages=[stage]
    )
    print(
        f"  supervised for {limit:.0f} s, {control.summary['steps']} steps: {last(control.path, 0)}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/memory-benchmark"))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for seed in range(options.seeds):
        measure(options.out.absolute() / f"seed-{seed}", seed)


if __name__ == "__main__":
    main()
