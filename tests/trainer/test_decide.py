"""What `train` does with an existing folder, as a table. `decide` reads no files, so none are made."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from sapwood import registry
from sapwood.config.recipe import Recipe
from sapwood.config.sections import EvalConfig
from sapwood.errors import BadInput
from sapwood.runs.files import to_json
from sapwood.trainer.guarded_settings import guarded_settings, is_guarded
from sapwood.trainer.resume import FolderAction, FolderState, RunPlan, decide


def plan_of(steps=(4,), budget=None, accept=(), data="a", **settings):
    recipe = Recipe(**settings)
    manifest = {
        "model": {"name": "m", "sha256": "0"},
        "data": {"train": data},
        "rewards": {},
        "env": {},
        "critics": [stage.algorithm.needs_critic for stage in recipe.each_stage()],
        "settings": json.loads(to_json(guarded_settings(recipe))),
        "steps": sum(steps),
        "budget": budget or {},
    }
    return RunPlan(manifest, steps, accept_changes=accept, has_stages=len(steps) > 1)


EMPTY = FolderState(Path("out"))
UNSAVED = replace(EMPTY, manifest=plan_of().manifest)
HALFWAY = replace(UNSAVED, step=2, checkpoint_steps=[2], has_metrics=True)
FINISHED = replace(
    HALFWAY,
    step=4,
    checkpoint_steps=[4],
    stage_ends=[{"step": 4, "stopped_by": "steps"}],
    summary={"status": "finished", "stages": [{"stopped_by": "steps"}]},
    export_is_current=True,
)
CAPPED = replace(HALFWAY, summary={"status": "budget"}, export_is_current=True)


@pytest.mark.parametrize(
    ("folder", "plan", "action"),
    [
        (EMPTY, plan_of(), FolderAction.START),
        (UNSAVED, plan_of(), FolderAction.RESUME),
        (UNSAVED, plan_of(seed=1), FolderAction.START),
        (HALFWAY, plan_of(), FolderAction.RESUME),
        (
            HALFWAY,
            plan_of(rollout={"timeout": 5}, update={"pack_tokens": 9}, device="cpu"),
            FolderAction.RESUME,
        ),
        (HALFWAY, plan_of(seed=1, accept=["seed"]), FolderAction.RESUME),
        (FINISHED, plan_of(), FolderAction.REPORT),
        (FINISHED, plan_of(steps=[6]), FolderAction.RESUME),
        (replace(FINISHED, export_is_current=False), plan_of(), FolderAction.RESUME),
        (replace(FINISHED, added_to_export=["notes.txt"]), plan_of(), FolderAction.REPORT),
        (CAPPED, plan_of(), FolderAction.REPORT),
        (CAPPED, plan_of(budget={"minutes": 9}), FolderAction.RESUME),
    ],
)
def test_the_action(folder, plan, action):
    decision = decide(folder, plan)
    assert (decision.action, decision.position.stage) == (action, 0)


@pytest.mark.parametrize(
    ("folder", "plan", "message"),
    [
        (HALFWAY, plan_of(seed=1), "seed: it was 0 and is now 1"),
        (HALFWAY, plan_of(data="b"), "data: `train` changed"),
        (HALFWAY, plan_of(steps=[1]), "has already done 2"),
        (HALFWAY, plan_of(lora={}, accept=["lora"]), "checkpoint cannot fit: lora"),
        (
            HALFWAY,
            plan_of(algorithm={"name": "ppo"}, accept=["algorithm"]),
            "checkpoint cannot fit: algorithm",
        ),
        (replace(UNSAVED, has_metrics=True), plan_of(seed=1), "differs from this recipe"),
        (replace(UNSAVED, manifest=UNSAVED.manifest | {"export_step": 4}), plan_of(), "no checkpoint"),
        (replace(FINISHED, added_to_export=["notes.txt"]), plan_of(steps=[6]), "notes.txt: the next export"),
    ],
)
def test_a_refusal(folder, plan, message):
    with pytest.raises(BadInput, match=message):
        decide(folder, plan)


def test_a_stage_that_has_just_ended_is_left_or_entered_again():
    stages = {"stages": [{}, {}]}
    folder = replace(FINISHED, manifest=plan_of([4, 4], **stages).manifest, summary=None)
    assert decide(folder, plan_of([4, 4], **stages)).position.stage == 1
    assert decide(folder, plan_of([5, 4], **stages)).position.stage == 0


def test_a_setting_that_an_earlier_release_recorded_and_that_is_now_free_is_not_compared():
    manifest = plan_of().manifest
    manifest["settings"]["rollout"]["timeout"] = manifest["settings"]["stages"]["0.rollout.timeout"] = 5
    assert decide(replace(HALFWAY, manifest=manifest), plan_of()).action is FolderAction.RESUME


def test_an_early_stop_holds_until_it_is_loosened():
    folder = replace(
        FINISHED,
        manifest=plan_of([9]).manifest,
        evals=[{"set": "held_out", "step": 4, "mean": 0.8}],
        stage_ends=[{"step": 4, "stopped_by": "threshold"}],
    )
    for stop_at, action in ((0.8, FolderAction.REPORT), (0.9, FolderAction.RESUME)):
        assert (
            decide(folder, replace(plan_of([9]), last_eval=EvalConfig(every=2, stop_at=stop_at))).action
            is action
        )


def test_exactly_these_settings_may_differ_on_a_resume():
    """A new setting is guarded unless it is marked, and then it must be added here."""
    free = set()
    for key in Recipe.known_keys():
        if not is_guarded(Recipe, key):
            free.add(key)
        elif section := Recipe.section_class(key):
            free |= {f"{key}.{name}" for name in section.model_fields if not is_guarded(section, name)}
    for name in registry.names("algorithm"):
        algorithm = registry.load("algorithm", name)
        unguarded = [key for key in algorithm.model_fields if not is_guarded(algorithm, key)]
        assert unguarded == (["teacher"] if name == "distill" else [])  # Its files are hashed instead.
    expected = (
        "out steps epochs device precision accept_changes callbacks update eval checkpoint budget sandbox "
        "log engine cluster rollout.max_staleness rollout.max_batch rollout.max_envs rollout.timeout "
        "rollout.cache_tokens "
        # These are compared by a hash of what they name.
        "policy model tools agent env env_options rewards teacher lora.adapter data.train data.eval "
        "data.extra_eval data.eval_fraction data.eval_limit data.split_by data.prompt data.answer "
        "data.system data.examples"
    )
    assert free == set(expected.split())
