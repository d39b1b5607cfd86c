"""Times whole GRPO steps of Sapwood and of TRL in turn, on the same prompts, training all weights with AdamW.

python benchmarks/against_trl --data FOLDER             SmolLM2-135M, on real prompts
python benchmarks/against_trl --shape 1.5B --device cuda    random weights, with no downloads
python benchmarks/against_trl --data FOLDER --tasks 20 --trl    Sapwood alone, at another size
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from hybrid_model import save_hybrid_model
from trainers import TRL_SETTINGS
from workloads import (
    ATTEMPTS,
    SHAPES,
    WORKLOADS,
    random_prompts,
    real_prompts,
    save_random_model,
)

import sapwood  # noqa: F401  Its settings for telemetry and huge pages then reach TRL's process too.

DEADLINE_SECONDS = 3600


def measure(job: dict) -> dict | None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(job))
        command = [sys.executable, Path(__file__).with_name("trainers.py"), folder]
        # Sapwood shortens its threads' spinning, for the sake of other programs. TRL keeps the default.
        environment = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=DEADLINE_SECONDS, env=environment
        )
        if done.returncode:
            print(f"{job['setting'] or 'Sapwood'} failed:\n{done.stderr[-2000:]}", file=sys.stderr)
            return None
        for line in done.stderr.splitlines():
            if "FlexAttention is not used" in line:
                print(line)
        return json.loads(Path(folder, "result.json").read_text())


def typical(result: dict, key: str = "seconds") -> float:
    """The first step is a warm-up."""
    return median(result[key][1:])


def show(workload: str, trainer: str, result: dict, remark: str) -> None:
    steps = " ".join(f"{seconds:.2f}" for seconds in result["seconds"][1:])
    print(
        f"{workload:10} {trainer:15} {typical(result):6.2f} s a step ({steps})  {result['peak_gb']:5.2f} GB  "
        f"{fmean(result['tokens_sampled'][1:]):5.0f} sampled  {remark}",
        flush=True,
    )


def profile(ours: dict) -> str:
    sampling, update, optimizer = (
        typical(ours, f"seconds_{part}") for part in ("sampling", "update", "optimizer")
    )
    seconds, distinct = sum(ours["seconds"][1:]), ours["tokens_trained"][1:]
    rate = sum(ours["flops"][1:]) / seconds
    return (
        f"{fmean(distinct):.0f} distinct, {1e3 * seconds / sum(distinct):.1f} ms each; "
        f"sampling {sampling:.2f} s, update {update - optimizer:.2f} s, optimizer {optimizer:.2f} s; "
        f"{rate / ours['matrix_rate']:.0%} of {ours['matrix_rate'] / 1e9:.0f} GFLOP/s in {ours['precision']}"
    )


def compare(name: str, job: dict, settings: list[str]) -> str:
    """Prints each trainer's times, and returns a row of the table, against TRL's fastest setting."""
    if not (ours := measure(job | {"setting": None})):
        sys.exit(1)
    show(name, "Sapwood", ours, profile(ours))
    results = {}
    for setting in settings:
        if theirs := measure(job | {"setting": setting, "prompts": ours["order"]}):
            results[setting] = theirs
            speed, memory = typical(theirs) / typical(ours), ours["peak_gb"] / theirs["peak_gb"]
            show(
                name,
                f"TRL {setting}",
                theirs,
                f"Sapwood: {speed:.1f} times the speed, {memory:.0%} of the memory",
            )
    parts = [typical(ours, f"seconds_{part}") for part in ("sampling", "update", "optimizer")]
    row = (
        f"| `{name}` | {parts[0]:.2f}, {parts[1] - parts[2]:.2f}, {parts[2]:.2f} s | {typical(ours):.2f} s |"
    )
    if not results:
        if settings:
            sys.exit(1)
        return f"{row} | | {ours['peak_gb']:.1f} GB |"
    setting, best = min(results.items(), key=lambda item: typical(item[1]))
    return (
        f"{row} {typical(best):.2f} s, {setting} | {typical(best) / typical(ours):.1f} times | "
        f"{ours['peak_gb']:.1f} of {best['peak_gb']:.1f} GB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--data", type=Path, help="holds gsm8k/train.jsonl and xquad/{corpus,questions}.jsonl"
    )
    source.add_argument("--shape", choices=SHAPES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with --data")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--trl", nargs="*", choices=TRL_SETTINGS, default=list(TRL_SETTINGS))
    parser.add_argument("--steps", type=int, default=5, help="timed, after one to warm up")
    parser.add_argument("--tasks", type=int, help="in each step; by default 2, or 1 for `document`")
    parser.add_argument("--attempts", type=int, default=ATTEMPTS)
    options = parser.parse_args()
    steps, rows = options.steps + 1, []
    for name in options.workloads:
        workload = WORKLOADS[name]
        tasks = options.tasks or workload.tasks
        with tempfile.TemporaryDirectory() as model:
            if name == "hybrid":
                save_hybrid_model(Path(model))
            elif options.shape:
                save_random_model(options.shape, Path(model))
            if is_random := name == "hybrid" or options.shape:
                prompts = random_prompts(name, steps * tasks)
            else:
                prompts = real_prompts(name, options.data, options.model, steps * tasks)
            job = {
                "model": model if is_random else options.model,
                "prompts": prompts,
                "new_tokens": workload.new_tokens,
                "trl_rows": workload.trl_rows,
                "steps": steps,
                "tasks": tasks,
                "attempts": options.attempts,
                "device": options.device,
            }
            rows.append(compare(name, job, options.trl))
    print("\n| Workload | Sampling, update, optimizer | Sapwood | TRL's fastest | Speed-up | Peak memory |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
