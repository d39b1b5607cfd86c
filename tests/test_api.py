"""The public surface is promised for good. A name may be added here, and never removed or changed."""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
import typer

import sapwood
from sapwood import registry
from sapwood.cli.main import app
from sapwood.config.recipe import Recipe
from sapwood.envs import catalog
from sapwood.features.memory.recall_env import RecallOptions
from sapwood.features.search.env import SearchOptions
from sapwood.features.unit_tests.workspace.env import WorkspaceOptions
from sapwood.recipes import bundled
from sapwood.rewards.functions import FunctionConfig
from sapwood.sandbox.sandbox import Result

DOCS = Path(__file__).parents[1] / "docs"
API = (DOCS / "api.md").read_text(encoding="utf-8")

NAMES = [
    "BadInput",
    "Callback",
    "DiffusionModel",
    "Env",
    "Event",
    "LearnedOptimizer",
    "MemoryChat",
    "Muon",
    "Run",
    "RunFailed",
    "Sandbox",
    "Step",
    "Task",
    "train",
]
SIGNATURES = {
    "train": "(recipe=None, **settings)",
    "Env.reset": "(self, task)",
    "Env.step": "(self, action)",
    "Env.close": "(self)",
    "Step": "(observation=None, reward=0.0, done=False)",
    "Task": "(place, prompt, answer=None, columns=<factory>, seed=0, *, source=None)",
    "Event": "(path, stage, step, stop_stage, epoch=None, metrics=<factory>, episode=None)",
    "Run": "(path, summary)",
    "Sandbox": "(**options)",
    "Sandbox.run": "(self, code, stdin='')",
    "Sandbox.run_async": "(self, code, stdin='')",
    "LearnedOptimizer": "(params, controller)",
    "LearnedOptimizer.step": "(self, closure=None, *, loss=None)",
    "DiffusionModel": "(folder, *, device='auto', trust_remote_code=False)",
    "DiffusionModel.generate": "(self, prompt, *, temperature=0.0, seed=None)",
    "MemoryChat": "(folder, *, device='auto')",
    "MemoryChat.reply": "(self, query, *, temperature=0.0, seed=None)",
    "MemoryChat.tell": "(self, query, answer='')",
    "MemoryChat.reset": "(self)",
    "MemoryChat.save": "(self, path)",
    "MemoryChat.restore": "(self, path)",
    "Muon": "(model, lr=1e-05, *, adamw_lr=None, weight_decay=0.0, momentum=0.95, nesterov=True, "
    "scale='adamw', betas=(0.9, 0.999), eps=1e-08)",
}
COMMANDS = {
    "train": "RECIPE [KEY=VALUE]...",
    "check": "RECIPE [KEY=VALUE]...",
    "score": "RECIPE FILE [KEY=VALUE]...",
    "eval": "RUN|RECIPE [KEY=VALUE]... --json --checkpoint --out",
    "export": "RUN DIR [KEY=VALUE]... --checkpoint --adapter --bfloat16",
    "verify": "RUN [KEY=VALUE]...",
    "view": "RUN... --port --out",
    "serve": "ENV [KEY=VALUE]... --port",
    "chat": "RUN|MODEL [KEY=VALUE]... --port",
    "init": "[NAME]",
}
RECIPE_KEYS = {
    "": "policy model out steps seed device precision accept_changes tools env env_options rewards "
    "agent freeze callbacks stages mix epochs",
    "data": "train eval extra_eval eval_fraction eval_limit split_by prompt answer system examples chat "
    "no_call_reply sampling call_share",
    "rollout": "prompts group_size temperature top_p top_k max_tokens max_turns max_tool_tokens context stop "
    "template_options refill max_staleness max_batch cache_tokens max_envs timeout",
    "algorithm": "name loss advantage clip_low clip_high kl entropy epochs target_kl gamma lam gae_over "
    "value_clip credit imitation beta min_reward minibatches teacher hint teacher_system reward_weight",
    "critic": "model lr weight_decay",
    "teacher": "function branches model url key_env max_tokens max_tokens_field temperature concurrency "
    "timeout retries input_price output_price extra_body",
    "optimizer": "name lr update_kl adamw_lr weight_decay betas max_grad_norm schedule warmup_steps",
    "lora": "rank alpha targets adapter quantize",
    "memory": "kind slots width reads lr weight_decay unfreeze reset_from reset_probability",
    "diffusion": "steps block order likelihood scored_steps trust_remote_code",
    "update": "pack_tokens activation_checkpointing measure_kl",
    "eval": "every rewards samples temperature by stop_at patience min_gain",
    "checkpoint": "every keep",
    "budget": "sampled_tokens judge_requests judge_tokens teacher_requests teacher_tokens minutes dollars",
    "sandbox": "backend seconds memory_mb processes file_mb output_bytes workers",
    "log": "tensorboard wandb",
    "engine": "name url key_env timeout concurrency command flags take_turns merge_lora",
    "cluster": "address learners samplers sampler_restarts timeout",
}
REWARD_OPTIONS = {
    "a function": "timeout concurrency reward_kwargs",
    "math": "timeout workers",
    "tool_calls": "partial_credit",
    "tool_syntax": "",
    "exact": "",
    "f1": "",
    "format": "tags pattern",
    "length": "max_tokens free_tokens",
    "unit_tests": "format_weight passed_weight efficiency_weight require_all",
    "judge": "model url key_env max_tokens max_tokens_field temperature concurrency timeout retries "
    "input_price output_price rubric max_score max_attempt_bytes reason extra_body",
    "workspace": "passed_weight efficiency_weight require_all free_calls",
    "search": "process judge by",
    "recall": "measure fact earlier embedding cosine",
    "grounding": "reference capitals negations style fluency entailment judge",
}


def test_names():
    assert sapwood.__all__ == dir(sapwood) == NAMES
    assert all(getattr(sapwood, name) and re.search(rf"\| `{name}\b", API) for name in NAMES)
    assert issubclass(sapwood.BadInput, ValueError) and issubclass(sapwood.RunFailed, RuntimeError)
    assert all(hasattr(sapwood.Run, name) for name in ("status", "model_path")) and sapwood.Task.messages
    fields = [field.name for field in dataclasses.fields(Result)]
    assert fields == ["stdout", "stderr", "exit_code", "timed_out", "truncated"]


def test_hooks_and_stage_keys():
    hooks = (
        "stage_start step_start episode reward epoch_start policy_update critic_update epoch_end step_end "
    )
    hooks += "evaluation stage_end train_end"
    assert [name[3:] for name in vars(sapwood.Callback) if name.startswith("on_")] == hooks.split()
    keys = "name steps epochs rewards env env_options tools agent freeze callbacks data rollout algorithm "
    keys += "optimizer mix "
    assert set(Recipe.stage_keys()) == set(
        f"{keys}critic eval update sandbox teacher memory diffusion".split()
    )


def test_names_below_the_top():
    assert issubclass(importlib.import_module("sapwood.sandbox").SandboxError, Exception)
    assert importlib.import_module("sapwood.envs.calculator").evaluate(expression="1 / 3") * 3 == 1
    words = importlib.import_module("sapwood.recipes.words")
    assert len(words.word_tokenizer(texts=["oak"], prefix_space=True, eos_token="<end>").encode("oak")) == 1


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments(name):
    owner, _, method = name.partition(".")
    public = getattr(sapwood, owner)
    parameters = inspect.signature(getattr(public, method) if method else public).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == SIGNATURES[name]


def test_commands_and_flags():
    found = {
        name: " ".join(one.opts[0] if one.opts[0].startswith("--") else one.metavar for one in command.params)
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert found == COMMANDS
    for name, words in COMMANDS.items():
        (row,) = re.findall(rf"\| `sapwood {name} .*", API)
        assert all(flag in row for flag in re.findall(r"--\w+", words))


def test_version():
    done = subprocess.run(
        [sys.executable, "-m", "sapwood", "--version"], capture_output=True, text=True, timeout=60
    )
    stated = tomllib.loads((DOCS.parent / "pyproject.toml").read_text())["project"]["version"]
    assert (done.returncode, done.stdout) == (0, f"sapwood {stated}\n")


def test_recipe_keys():
    found = {"": set()}
    for name in Recipe.known_keys():
        if section_class := Recipe.section_class(name):
            found[name] = set(section_class.model_fields)
        else:
            found[""].add(name)
    for name in registry.names("algorithm"):
        found["algorithm"] |= set(registry.load("algorithm", name).model_fields)
    assert found == {section: set(keys.split()) for section, keys in RECIPE_KEYS.items()}


def test_rewards_and_their_options():
    found = {"a function": set(FunctionConfig.model_fields)}
    for name in registry.names("reward"):
        found[name] = set(registry.load("reward", name).config_class.model_fields)
    assert found == {name: set(keys.split()) for name, keys in REWARD_OPTIONS.items()}


def test_environments_and_their_options():
    assert sorted(registry.names("env")) == ["optimizer", "recall", "search", "workspace"]
    assert " ".join(RecallOptions.model_fields) == "strategy turns teacher_forcing"
    assert (
        " ".join(inspect.signature(catalog.find_env("optimizer")).parameters)
        == "type text shaped irreducible"
    )
    assert " ".join(WorkspaceOptions.model_fields) == "size_mb runtime"
    assert " ".join(SearchOptions.model_fields) == "corpus retriever top_k rounds passage_characters timeout"


def test_bundled_recipes():
    assert sorted(bundled()) == [
        "agent",
        "code",
        "diffusion",
        "functions",
        "gsm8k",
        "memory",
        "optimizer",
        "qa",
        "quickstart",
        "repair",
        "search",
        "search_3b",
        "support",
    ]
    assert all(f"`{name}`" in API for name in bundled())


def test_a_copied_recipe_imports_only_what_is_promised():
    folder = Path(sapwood.__file__).with_name("recipes")
    sources = "".join(path.read_text(encoding="utf-8") for path in folder.glob("*.py"))
    imported = {".".join(found) for found in re.findall(r"from (sapwood\S*) import (.+)", sources)}
    assert imported == {"sapwood.envs.calculator.evaluate", "sapwood.recipes.words.word_tokenizer"}
    assert all(f"`{name}(" in API for name in imported)


def test_what_serve_offers():
    from support.openenv_servers import GenericEnvClient, served

    with served("quickstart") as url, GenericEnvClient(url).sync() as client:
        first = client.reset(seed=0, task_id=0, split="train")
        assert set(first.observation) == {"messages", "tools", "metadata"}
        assert set(client.step({"content": "1", "tool_calls": []}).metadata) == {"stop", "parts"}
        for route in ("/schema", "/metadata", "/health"):
            assert httpx.get(url + route, trust_env=False).is_success and f"| `{route}` |" in API
    assert "| `/ws` |" in API
