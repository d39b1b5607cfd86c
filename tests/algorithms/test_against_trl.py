"""Given the same completions and rewards, TRL's GRPOTrainer ends with the same weights as Sapwood."""

from itertools import groupby

import datasets
import pytest
import torch
import transformers
import trl

import sapwood
from support import runs

STEPS, PROMPTS, GROUP_SIZE, MAX_TOKENS, TEMPERATURE, RATE = 3, 2, 4, 8, 0.7, 1e-3


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def replay_with_trl(model, episodes, loss_type, out):
    steps = (list(step) for _, step in groupby(episodes, lambda episode: episode["step"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def rollout(prompts, trainer):
        step = next(steps)
        assert prompts == [episode["turns"][0]["observation"] for episode in step]
        return {
            "prompt_ids": tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"],
            "completion_ids": [episode["turns"][0]["decisions"] for episode in step],
            "logprobs": None,
            "recorded": [episode["reward"] for episode in step],
        }

    config = trl.GRPOConfig(
        output_dir=out,
        max_steps=STEPS,
        use_cpu=True,
        bf16=False,
        shuffle_dataset=False,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=PROMPTS,
        max_completion_length=MAX_TOKENS,
        temperature=TEMPERATURE,
        loss_type=loss_type,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
    )
    rows = [{"prompt": episode["turns"][0]["observation"]} for episode in episodes[::GROUP_SIZE]]
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model),
        lambda recorded, **_: recorded,
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        rollout_func=rollout,
    )
    trainer.train()
    return trainer.model


@pytest.mark.parametrize("name", ["grpo", "dapo"])
def test_the_update_is_trls(name, models, settings_for, tmp_path):
    rollout = {"prompts": PROMPTS, "group_size": GROUP_SIZE, "max_tokens": MAX_TOKENS}
    # The stop strings vary the lengths, without which the two losses are the same.
    rollout |= {"temperature": TEMPERATURE, "stop": [*"abcdefghijklmnopqrstuvwxyz0123456789"][::2]}
    settings = {"algorithm": {"name": name}, "rollout": rollout, "optimizer": {"lr": RATE}}
    run = sapwood.train(**settings_for(steps=STEPS, precision="float32", **settings))
    episodes = runs.episodes(run.path)
    assert len({episode["length"] for episode in episodes}) > 2

    load = transformers.AutoModelForCausalLM.from_pretrained
    start, ours = weights(load(models())), weights(load(run.model_path))
    theirs = weights(replay_with_trl(models(), episodes, name, tmp_path / "trl"))
    assert (ours - theirs).norm() < 0.01 * (theirs - start).norm()
