"""How often `grounding` prefers a DART text to a spoilt copy: python benchmarks/grounding.py dart.json

The reward sees the triples and no reference. A tie counts as a miss. The rules were developed on a quarter of
the graphs (--development), and the figures in the docs are from the others.
"""

import argparse
import json
import random
import re
import time
import zlib
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from sapwood.data.evidence import read_evidence
from sapwood.data.tasks import DataConfig, to_task
from sapwood.features.grounding.reward import Grounding, GroundingConfig
from sapwood.features.grounding.words import unhumped


def spoilt(text, triples, values, draw):
    """Values and claims come from other graphs of the same source, so they are plausible."""
    own = {value.lower() for triple in triples for value in (triple[0], triple[2])}
    said = [
        (found, r) for _, r, o in triples if (found := re.search(rf"(?i)(?<!\w){re.escape(o)}(?!\w)", text))
    ]
    everything = sorted({value for listed in values.values() for value in listed})
    if said:
        found, relation = draw.choice(said)
        others = [
            [one for one in listed if one.lower() not in own] for listed in (values[relation], everything)
        ]
        yield (
            "One value changed",
            text[: found.start()] + draw.choice(others[0] or others[1]) + text[found.end() :],
        )
    absent = sorted(set(values) - {relation for _, relation, _ in triples})
    if claims := [(r, o) for r in absent for o in values[r] if o.lower() not in own]:
        relation, value = draw.choice(claims)
        claim, body = (
            f"{unhumped(relation).replace('_', ' ').lower().strip('[]')} is {value}",
            text.rstrip(" ."),
        )
        yield "A claim added as a sentence", f"{body}. Its {claim}."
        yield "A claim added as a clause", f"{body}, and its {claim}{text[len(body) :]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--development", action="store_true", help="also prints the misses")
    options = parser.parse_args()
    rows = json.loads(options.file.read_text(encoding="utf-8"))
    rows = [
        r for r in rows if (zlib.crc32(json.dumps(r["tripleset"]).encode()) % 4 == 0) == options.development
    ]
    values = defaultdict(lambda: defaultdict(list))
    for row in rows:
        row["source"] = "E2E" if row["annotations"][0]["source"] == "e2e" else "Wikipedia"
        for _, relation, value in row["tripleset"]:
            values[row["source"]][relation].append(value)
    reward, draw = Grounding(GroundingConfig(), None), random.Random(0)
    wins, parts, seconds = defaultdict(list), defaultdict(list), []
    for row in rows:
        task, text = to_task("", {"triples": row["tripleset"]}, DataConfig()), row["annotations"][0]["text"]
        evidence, started = read_evidence("", task.columns), time.perf_counter()
        own = reward.by_rules(task, evidence, text)
        seconds.append(time.perf_counter() - started)
        for name, value in own.parts.items():
            parts[name].append(value)
        for kind, other in spoilt(text, row["tripleset"], values[row["source"]], draw):
            theirs = reward.by_rules(task, evidence, other)
            for source in (row["source"], "all"):
                wins[kind, source].append(own.value > theirs.value)
            if options.development and own.value <= theirs.value:
                print(f"{row['tripleset']}\n  {text} {own}\n  {other} {theirs}")
    print(f"{len(rows)} graphs, {1e3 * fmean(seconds):.1f} ms a text")
    print("The references:", ", ".join(f"{name} {fmean(own):.2f}" for name, own in parts.items()))
    for (kind, source), won in sorted(wins.items()):
        print(f"| {kind} | {source} | {len(won)} | {fmean(won):.1%} |")


if __name__ == "__main__":
    main()
