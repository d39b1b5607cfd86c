"""Runs one trainer on one job, in a process of its own, and writes what it measured."""

import json
import resource
import sys
import time
import zlib
from itertools import pairwise
from pathlib import Path

from arithmetic import flops, matrix_rate

# TRL's defaults add gradient checkpointing, which only slows it at this size.
TRL_SETTINGS = {
    "float32": {"bf16": False, "model_init_kwargs": {"dtype": "float32"}},
    "mixed": {"bf16": True, "model_init_kwargs": {"dtype": "float32"}},
    "bfloat16": {"bf16": False, "model_init_kwargs": {"dtype": "bfloat16"}},
    "continuous": {
        "bf16": False,  # with autocast, its sampling fails
        "model_init_kwargs": {"dtype": "bfloat16"},
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"num_blocks": 64, "max_batch_tokens": 2048},
    },
}
RATE = 1e-6


def distinct_reward(completions, **_):
    """Differs for every distinct reply, so that no trainer can skip any."""
    return [zlib.crc32(repr(completion).encode()) / 2**32 for completion in completions]


def run_sapwood(job: dict, out: Path) -> dict:
    import sapwood

    def reward(completions, prompts, **_):
        seen.setdefault(json.dumps(prompts[0]))
        return distinct_reward(completions)

    seen: dict[str, None] = {}
    run = sapwood.train(
        model=job["model"],
        out=out,
        steps=job["steps"],
        device=job["device"],
        data={"train": [{"prompt": prompt} for prompt in job["prompts"]], "eval_fraction": 0},
        rewards=[reward],
        rollout={"prompts": job["tasks"], "group_size": job["attempts"], "max_tokens": job["new_tokens"]},
        algorithm={"name": "dapo"},
        optimizer={"name": "adamw", "lr": RATE},
        checkpoint={"every": 0},
        update={"measure_kl": False},  # TRL has no such metric.
    )
    lines = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
    times = ("seconds", "seconds_sampling", "seconds_update", "seconds_optimizer")
    measured = {key: [line[key] for line in lines] for key in (*times, "tokens_sampled", "tokens_trained")}
    precision = json.loads((run.path / "manifest.json").read_text())["hardware"]["precision"]
    return measured | {"order": list(map(json.loads, seen)), "precision": precision}


def run_trl(job: dict, out: Path) -> dict:
    import datasets
    import torch
    import transformers
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if job["device"] != "cpu":
                torch.accelerator.synchronize()
            ends.append(time.perf_counter())

        on_train_begin = on_step_end

    rows_in_step = job["tasks"] * job["attempts"]
    rows_at_once = min(job["trl_rows"] or rows_in_step, rows_in_step)
    config = trl.GRPOConfig(
        output_dir=str(out),
        max_steps=job["steps"],
        use_cpu=job["device"] == "cpu",
        num_generations=job["attempts"],
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=rows_in_step // rows_at_once,
        max_completion_length=job["new_tokens"],
        loss_type="dapo",
        optim="adamw_torch_fused",
        learning_rate=RATE,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        logging_steps=1,
        disable_tqdm=True,
        **TRL_SETTINGS[job["setting"]],
    )
    rows = datasets.Dataset.from_list([{"prompt": prompt} for prompt in job["prompts"]])
    trainer = trl.GRPOTrainer(job["model"], distinct_reward, config, train_dataset=rows, callbacks=[Clock()])
    trainer.train()
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "loss" in line]
    return {
        "seconds": [end - start for start, end in pairwise(ends)],
        "tokens_sampled": [length * job["tasks"] * job["attempts"] for length in lengths],
    }


def peak_memory(device: str) -> float:
    """In GB, over the life of the process."""
    if device.startswith("cuda"):
        import torch

        return torch.cuda.max_memory_allocated(device) / 1e9
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    result = (run_trl if job["setting"] else run_sapwood)(job, folder / "run")
    result["peak_gb"] = peak_memory(job["device"])
    if not job["setting"]:
        result |= {
            "matrix_rate": matrix_rate(job["device"], result["precision"]),
            "flops": flops(job, result),
        }
    (folder / "result.json").write_text(json.dumps(result))
