"""How often the reward `tool_calls` agrees with BFCL's own checker, on the replies in folders of episodes.

    pip install --no-deps --target downloaded bfcl-eval
    python benchmarks/bfcl_agreement.py downloaded bfcl RUN [RUN ...]

`bfcl` is the folder of the runs' rows, from examples/bfcl.py. Both graders get the calls as Sapwood
parsed them.
"""

import json
import sys
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from types import SimpleNamespace


def load_checker(downloaded: Path):
    """The checker needs one flag from BFCL's table of models, which would import every vendor's SDK."""
    sys.path.insert(0, str(downloaded))
    models = defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=models)
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    def is_right(functions: list[dict], calls: list[dict], row: dict) -> bool:
        # BFCL takes a reply that cannot be decoded for one with no call.
        decoded = [] if any("error" in call for call in calls) else [call["function"] for call in calls]
        if not row["ground_truth"] or not decoded:
            return not row["ground_truth"] and not decoded
        output = [{call["name"]: call["arguments"]} for call in decoded]
        return ast_checker(functions, output, row["ground_truth"], Language.PYTHON, row["kind"], "")["valid"]

    return is_right


@cache
def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def compare(downloaded: Path, rows: Path, runs: list[Path]) -> None:
    is_right = load_checker(downloaded)
    files = (downloaded / "bfcl_eval/data").glob("BFCL_v?_live_*.json")
    functions = {question["id"]: question["function"] for file in files for question in read_lines(file)}
    counts, seen = Counter(), set()
    for episode in (one for run in runs for file in run.glob("episodes/*.jsonl") for one in read_lines(file)):
        file, _, number = episode["task"].rpartition(" line ")
        row, reply = read_lines(rows / Path(file).name)[int(number) - 1], episode["turns"][0]["action"]
        if (row["id"], reply["content"]) in seen:
            continue
        seen.add((row["id"], reply["content"]))
        calls = reply.get("tool_calls", [])
        ours, theirs = episode["parts"]["tool_calls"] == 1, is_right(functions[row["id"]], calls, row)
        if ours == theirs:
            counts["both right" if ours else "both wrong"] += 1
        elif theirs and episode["stop"] == "length":
            counts["only BFCL accepts a reply that was cut off"] += 1
        elif theirs and any("error" in call for call in calls):
            counts["only BFCL accepts a broken call where none is expected"] += 1
        else:
            counts["other differences"] += 1
            print(row["id"], f"ours {ours}:", [call["function"] for call in calls], row["ground_truth"])
    print(f"{len(seen)} distinct replies:", dict(counts.most_common()))


if __name__ == "__main__":
    compare(Path(sys.argv[1]), Path(sys.argv[2]), [Path(run) for run in sys.argv[3:]])
