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
from sapwood.features.grounding.fluency import Fluency
from sapwood.features.grounding.reward import Grounding, GroundingConfig, keywords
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


def written_out(triples):
    """Yields texts that a policy could make from the triples without writing anything."""
    plain = [
        (s, " ".join(unhumped(r).replace("_", " ").lower().strip("[]").split()), o) for s, r, o in triples
    ]
    yield "The triples as they are", " ".join(f"{s} {r} {o}." for s, r, o in triples)
    yield "The triples, with relations as lower-case words", " ".join(f"{s} {r} {o}." for s, r, o in plain)
    yield "The same, as one sentence", ", ".join(f"{s} {r} {o}" for s, r, o in plain) + "."
    yield 'The same, as "The R of S is O"', " ".join(f"The {r} of {s} is {o}." for s, r, o in plain)
    yield 'The same, as "S\'s R is O"', " ".join(f"{s}'s {r} is {o}." for s, r, o in plain)


def measure_fluency(model, rows):
    fluency, draw, scores = Fluency(model), random.Random(0), defaultdict(list)
    for row in rows:
        text = row["annotations"][0]["text"]
        words, at = text.split(), draw.randrange(1, len(text.split()) - 1)
        texts = {
            "The person's text": text,
            "Two neighbouring words swapped": " ".join(
                [*words[: at - 1], words[at], words[at - 1], *words[at + 1 :]]
            ),
            "A word doubled": " ".join([*words[: at + 1], *words[at:]]),
        }
        known = keywords(read_evidence("", {"triples": row["tripleset"]}))
        for kind, one in [*texts.items(), list(written_out(row["tripleset"]))[1]]:
            scores[kind].append(fluency(known, one))
    for kind, theirs in scores.items():
        wins = [own > other for own, other in zip(scores["The person's text"], theirs, strict=True)]
        print(f"| {kind} | {fmean(theirs):.2f} | {fmean(wins):.0%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--development", action="store_true", help="also prints the misses")
    parser.add_argument("--fluency", help="a language model, which is then measured on 100 graphs")
    options = parser.parse_args()
    rows = json.loads(options.file.read_text(encoding="utf-8"))
    rows = [
        r for r in rows if (zlib.crc32(json.dumps(r["tripleset"]).encode()) % 4 == 0) == options.development
    ]
    if options.fluency:
        measure_fluency(options.fluency, random.Random(0).sample(rows, 100))
    else:
        measure_rules(rows, options.development)


def measure_rules(rows, print_misses):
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
        for source in (row["source"], "all"):
            wins["(Marked unsupported)", source].append(own.parts["unsupported"])
        rivals = [
            *spoilt(text, row["tripleset"], values[row["source"]], draw),
            *written_out(row["tripleset"]),
        ]
        for kind, other in rivals:
            theirs = reward.by_rules(task, evidence, other)
            for source in (row["source"], "all"):
                wins[kind, source].append(own.value > theirs.value)
            if print_misses and own.value <= theirs.value:
                print(f"{row['tripleset']}\n  {text} {own}\n  {other} {theirs}")
    print(f"{len(rows)} graphs, {1e3 * fmean(seconds):.1f} ms a text")
    print("The references:", ", ".join(f"{name} {fmean(own):.2f}" for name, own in parts.items()))
    for (kind, source), won in sorted(wins.items()):
        print(f"| {kind} | {source} | {len(won)} | {fmean(won):.1%} |")


if __name__ == "__main__":
    main()
