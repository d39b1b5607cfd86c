"""Rows from the generators of reasoning-gym, and a reward that runs its scorers in the sandbox.

It needs `pip install reasoning-gym`. To add a generator, add a line at the end and an entry in mix.toml.
"""

import json
from functools import partial

import reasoning_gym

import sapwood

# Some scorers pass the reply to `eval`. Each reply gets a process of its own, so one that hangs or crashes
# costs only itself.
SCORING = """
import json, os, signal, sys
os.environ.update(OPENBLAS_NUM_THREADS="1", MPLCONFIGDIR="/tmp")
import reasoning_gym

RIGHT = 42
passed = []
for reply, entry in json.load(sys.stdin):
    score = reasoning_gym.get_score_answer_fn(entry["metadata"]["source_dataset"])
    if not (child := os.fork()):
        os.close(1)
        signal.alarm(2)
        try:
            os._exit(RIGHT if score(reply, entry) == 1 else 0)
        finally:
            os._exit(0)
    passed.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == RIGHT)
print(json.dumps(passed))
"""
sandbox = sapwood.Sandbox(seconds=120, memory_mb=2048)


async def solved(completions: list[str], entry: list[str], **_) -> list[float]:
    """Pays only for full marks, since the default scorer gives some for a reply that contains the answer."""
    pairs = [(reply.strip(), json.loads(row)) for reply, row in zip(completions, entry, strict=True)]
    result = await sandbox.run_async(SCORING, json.dumps(pairs))
    if result.exit_code:
        raise RuntimeError(f"reasoning-gym's scorer did not run: {result.stderr[-500:]}")
    return [float(passed) for passed in json.loads(result.stdout.splitlines()[-1])]


def rows(name: str, **options):
    """Yields distinct tasks, which Sapwood splits. Two seeds of a generator would give overlapping sets."""
    entries = reasoning_gym.create_dataset(name, size=2000, seed=0, **options)
    for entry in {entry["question"]: entry for entry in entries}.values():
        yield {"question": entry["question"], "answer": entry["answer"], "entry": json.dumps(entry)}


legs = partial(rows, "leg_counting", min_animals=1, max_animals=2, max_instances=3)
sums = partial(rows, "chain_sum", max_terms=3, max_digits=2)
