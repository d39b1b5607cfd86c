"""Times steps of the quickstart alone, and beside one other process that keeps a core busy.

python benchmarks/busy.py [STEPS]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

RECIPE = Path(__file__).parents[1] / "src/sapwood/recipes/quickstart.1.toml"


def seconds(steps):
    with tempfile.TemporaryDirectory() as out:
        settings = [f"out={out}", f"steps={steps}", "data.eval=none", "data.eval_fraction=0"]
        command = [sys.executable, "-m", "sapwood", "train", str(RECIPE), *settings]
        subprocess.run(command, check=True, capture_output=True, timeout=3600)
        return sum(
            json.loads(line)["seconds"] for line in Path(out, "metrics.jsonl").read_text().splitlines()
        )


def main(steps=5):
    alone = seconds(steps)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            beside = seconds(steps)
        finally:
            other.kill()
    print(
        f"{alone:.1f} s alone, and {beside:.1f} s beside a busy process: {beside / alone:.2f} times as long"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
