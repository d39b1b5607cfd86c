"""Trains a Sapwood recipe's tasks with TRL's GRPOTrainer, and returns curves like those of `runs.train`."""

import tempfile
import time
from collections.abc import Callable, Sequence
from statistics import fmean

import datasets
import peft
import torch
import transformers
import trl

from sapwood.config.reading import read_recipe
from sapwood.data.tasks import load_tasks
from sapwood.episode import Task

Score = Callable[[str, object], float]  # Of a completion, given the row's answer.
EVAL_BATCH = 12


@torch.no_grad()
def evaluate(model, tokenizer, tasks: Sequence[Task], score: Score, max_tokens: int) -> float:
    scores = []
    tasks = sorted(tasks, key=lambda task: len(task.messages[-1]["content"]))
    for start in range(0, len(tasks), EVAL_BATCH):
        batch = tasks[start : start + EVAL_BATCH]
        inputs = tokenizer.apply_chat_template(
            [task.messages for task in batch], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens)
        replies = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        scores += [score(reply, task.answer) for reply, task in zip(replies, batch, strict=True)]
    return fmean(scores)


def train_with_trl(settings: dict, score: Score) -> dict:
    """Takes the model, tasks, batch, LoRA, learning rate and evaluations from a recipe for DAPO."""
    recipe = read_recipe(None, **settings)
    tasks, rollout = load_tasks(recipe.data), recipe.rollout
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model, padding_side="left")
    curves = {"steps": [], "evals": []}

    class Recorder(transformers.TrainerCallback):
        def on_train_begin(self, _, state, control, model, **__):
            self.evaluate(state.global_step, control, model)

        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_step_end(self, _, state, control, model, **__):
            curves["steps"].append({"seconds": time.perf_counter() - self.started})
            if state.global_step % recipe.eval.every == 0:
                self.evaluate(state.global_step, control, model)

        def evaluate(self, step, control, model):
            mean = evaluate(model, tokenizer, tasks.held_out["held_out"], score, rollout.max_tokens)
            curves["evals"].append({"set": "held_out", "step": step, "mean": mean})
            control.should_training_stop |= mean >= recipe.eval.stop_at
            print(f"step {step}: held out {mean:.3f}", flush=True)

    def reward(completions, row, **_):
        answers = [tasks.train[number].answer for number in row]
        return [score(one[0]["content"], answer) for one, answer in zip(completions, answers, strict=True)]

    with tempfile.TemporaryDirectory() as out:
        config = trl.GRPOConfig(
            output_dir=out,
            seed=recipe.seed,
            max_steps=recipe.steps,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": recipe.precision},
            num_generations=rollout.group_size,
            per_device_train_batch_size=rollout.group_size,
            gradient_accumulation_steps=rollout.prompts,
            max_completion_length=rollout.max_tokens,
            temperature=rollout.temperature,
            loss_type="dapo",
            epsilon_high=0.28,
            entropy_coef=recipe.algorithm.entropy,
            learning_rate=recipe.optimizer.lr,
            lr_scheduler_type="constant",
            gradient_checkpointing=False,  # It is TRL's default, and only slows it at this size.
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rank = recipe.lora.rank
        lora = peft.LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        rows = [{"prompt": task.messages, "row": number} for number, task in enumerate(tasks.train)]
        trl.GRPOTrainer(
            recipe.model,
            reward,
            config,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=lora,
            callbacks=[Recorder()],
        ).train()
    return curves
