"""Reads and checks everything that a recipe names, other than the model, so that mistakes show at once."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from sapwood.config.recipe import Recipe
from sapwood.data.demonstrations import scripted_replies
from sapwood.data.tasks import TaskSets
from sapwood.envs.catalog import built_in_class, env_maker, find_tools, open_built_in
from sapwood.episode import EpisodeOrigin, Task
from sapwood.errors import BadInput
from sapwood.policies.base import find_policy
from sapwood.rewards.catalog import built_in_reward
from sapwood.rewards.functions import TrainerState
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.balanced import balance_warnings
from sapwood.rollout.collector import Brancher
from sapwood.rollout.config import RolloutConfig
from sapwood.rollout.outside.opening import open_program
from sapwood.rollout.stage_data import StageData
from sapwood.runs.hashes import hash_value
from sapwood.runs.ledger import Ledger
from sapwood.trainer.env_identity import env_identity
from sapwood.trainer.held_out import rows_by_value
from sapwood.trainer.task_sets import have_same_tasks, read_tasks
from sapwood.utils.background import BackgroundLoop


class StageRewards:
    """A stage's scorers, with the event loop that they run on and the ledger that they charge."""

    def __init__(self, recipe: Recipe, stack: ExitStack, previous: "StageRewards | None" = None) -> None:
        """A stage shares the event loop and the ledger of the `previous` stage, if there is one."""
        self.recipe, self._stack = recipe, stack
        self.background: BackgroundLoop = previous.background if previous else BackgroundLoop()
        self.ledger: Ledger = previous.ledger if previous else Ledger(budget=recipe.budget)
        if previous is None:
            stack.callback(self.background.close)
        self.scorer = self._open(recipe.rewards)
        self.eval_scorer = self.scorer if recipe.eval.rewards is None else self._open(recipe.eval.rewards)

    def _open(self, rewards: Mapping[Any, Any]) -> Scorer:
        recipe = self.recipe
        scorer = Scorer(
            rewards,
            sandbox=recipe.sandbox,
            ledger=self.ledger,
            turns=recipe.max_turns,
            needs_reward=not recipe.algorithm.needs_teacher,
        )
        self._stack.callback(lambda: self.background.run(scorer.close()))
        return scorer

    def check_tasks(self, scorer: Scorer, tasks: Sequence[Task]) -> None:
        """Raises BadInput for a task that the scorer could never score."""
        if tasks:
            scorer.check_tasks(tasks)
            self.background.run(scorer.prepare(tasks))

    def set_step(self, step: int) -> None:
        """Updates the `trainer_state` that rewards written for TRL may read."""
        progress = TrainerState(
            global_step=step,
            max_steps=self.recipe.steps,
            epoch=self._epochs_after(step),
            num_train_epochs=math.ceil(self._epochs_after(self.recipe.steps)),
        )
        for scorer in (self.scorer, self.eval_scorer):
            scorer.set_progress(progress)

    def _epochs_after(self, steps: int) -> float:
        """Returns how many passes over the training tasks that many steps make. This class has no tasks."""
        return 0.0

    def fingerprint(self) -> dict[str, str]:
        """Returns a hash of each reward, by name."""
        eval_only = self.eval_scorer.fingerprint() if self.eval_scorer is not self.scorer else {}
        return self.scorer.fingerprint() | {f"eval.{name}": digest for name, digest in eval_only.items()}


class StageInputs(StageRewards):
    """A stage's tasks, rewards and environment. Its `recipe` has the defaults that depend on the tasks."""

    def __init__(self, recipe: Recipe, stack: ExitStack, previous: "StageInputs | None" = None) -> None:
        is_language_model = find_policy(recipe.policy).is_language_model
        if recipe.model is None and is_language_model:
            raise BadInput("model is missing: name a model on the Hugging Face Hub, or a folder")
        if recipe.algorithm.always_samples:  # Otherwise this has to wait until the rows are read.
            _check_rewards(recipe, is_offline=False)
        for name in recipe.data.extra_eval:
            if not re.fullmatch(r"[\w .-]{1,100}", name):  # It becomes part of a file's name.
                raise BadInput(f"data.extra_eval: `{name}` may hold only letters, digits, spaces and . - _")
        super().__init__(recipe, stack, previous)

        same_tasks = previous is not None and have_same_tasks(previous.recipe, recipe)
        self.tasks: TaskSets = previous.tasks if previous and same_tasks else read_tasks(recipe)
        if recipe.eval.stops_early and not any(self.tasks.held_out.values()):
            raise BadInput("eval.stop_at and eval.patience need held-out tasks")
        origin = recipe.algorithm.episode_origin(self.tasks.train)
        if not recipe.algorithm.always_samples:
            _check_rewards(recipe, origin.is_offline)

        built_in_env = open_built_in(recipe.env, recipe.env_options)
        self.tools = find_tools(recipe.tools, recipe.sandbox)
        self.data = StageData(
            tasks=self.tasks,
            config=recipe.data,
            origin=origin,
            by_likelihood=origin.is_offline and not self.eval_scorer.rewards and not recipe.can_pay_itself,
            built_in_env=built_in_env,
            tool_schemas=[tool.schema for tool in self.tools],
            prompts_per_step=recipe.rollout.prompts,
        )
        self._check_rows()
        self.new_env = env_maker(
            built_in_env or recipe.env,
            recipe.env_options,
            self.tools,
            recipe.rollout.timeout,
            chat=is_language_model,
            sandbox=recipe.sandbox,
        )
        self.program = None if recipe.agent is None else open_program(recipe, stack)
        if built_in_env:
            built_in_env.check(self.data.all_tasks)
        self.brancher: Brancher | None = self._open_brancher(previous)
        self.env_hashes = env_identity(recipe.without_branches())
        self.recipe = self._with_task_defaults(recipe)
        self.warnings = list(self.tasks.warnings)
        if recipe.data.sampling == "balanced":
            self.warnings += balance_warnings(self.tasks.train)
        if self.program and recipe.rollout.max_tool_tokens != RolloutConfig().max_tool_tokens:
            self.warnings.append(
                "rollout.max_tool_tokens has no effect on an `agent`, which runs its own tools."
            )
        self.rows_by_value = rows_by_value(self.tasks.held_out, recipe.eval.by)

    def _check_rows(self) -> None:
        """Checks that each row has its demonstration, or what the rewards need to score it."""
        data = self.data
        if data.origin is EpisodeOrigin.SCRIPTS:
            for task in self.tasks.train:
                scripted_replies(task)
        for task in data.written_tasks:
            data.conversations(task)
        if data.origin.is_offline:
            self.check_tasks(self.eval_scorer, data.held_out_tasks)
        elif self.eval_scorer is self.scorer:
            self.check_tasks(self.scorer, data.all_tasks)
        else:
            self.check_tasks(self.scorer, self.tasks.train)
            self.check_tasks(self.eval_scorer, data.held_out_tasks)

    def _open_brancher(self, previous: "StageInputs | None") -> Brancher | None:
        for name, section in self.recipe.feature_sections.items():
            if not section.adds_branches:
                continue
            if self.data.origin is EpisodeOrigin.PAIRS:
                raise BadInput(f'[{name}] has no effect on pairs from a file; set {name} = "none"')
            if previous and previous.recipe.section(name) == section:
                return previous.brancher
            return self._closed_at_end(section.open_brancher(self.ledger))
        return None

    def _closed_at_end(self, brancher: Brancher) -> Brancher:
        self._stack.callback(lambda: self.background.run(brancher.close()))
        return brancher

    @property
    def entries(self) -> dict[str | None, "StageInputs"]:
        """The inputs of each entry of the stage's mix, by name, or else these under None."""
        return {None: self}

    def parts_of(self, name: str) -> list[str]:
        """Returns the held-out sets that this one only gathers, as a mix's main set does."""
        return []

    def owner_of(self, name: str) -> tuple["StageInputs", str]:
        """Returns the entry that a held-out set belongs to, and the set's name within it."""
        return self, name

    def set_model(self, model: str | None) -> None:
        for inputs in {self, *self.entries.values()}:
            inputs.recipe = inputs.recipe.model_copy(update={"model": model})

    def _with_steps(self, recipe: Recipe) -> Recipe:
        if not recipe.epochs:
            return recipe
        steps = math.ceil(recipe.epochs * len(self.tasks.train) / recipe.rollout.prompts)
        return recipe.model_copy(update={"steps": steps})

    def _with_task_defaults(self, recipe: Recipe) -> Recipe:
        recipe = self._with_steps(recipe)
        if self.data.built_in_env and (most_turns := self.data.built_in_env.most_turns):
            max_turns = recipe.rollout.max_turns or most_turns
            if max_turns < most_turns:
                raise BadInput(f"rollout.max_turns: some tasks take {most_turns} turns; leave it out")
            recipe = recipe.with_settings(rollout={"max_turns": max_turns})
        return recipe

    def _epochs_after(self, steps: int) -> float:
        return steps * self.recipe.rollout.prompts / len(self.tasks.train)

    def basis(self, name: str) -> str:
        """Returns a hash of a held-out set and how it is played and scored. Only like scores are compared."""
        env = [self.env_hashes] if self.env_hashes else []
        temperature = 0.0 if self.data.by_likelihood else self.recipe.eval_temperature
        sampling = [{"samples": self.recipe.eval.samples, "temperature": temperature}] if temperature else []
        if temperature and (rollout := self.recipe.rollout).most_kept:
            sampling[0] |= {"top_p": rollout.top_p, "top_k": rollout.most_kept}
        return hash_value([self.tasks.fingerprint[name], self.eval_scorer.fingerprint(), *env, *sampling])


def _check_rewards(recipe: Recipe, is_offline: bool) -> None:
    """Checks that the episodes which are played can be scored."""
    if not is_offline and not recipe.algorithm.needs_teacher:
        recipe.algorithm.check_rollouts(recipe)
        if not recipe.rewards and not recipe.can_pay_itself:
            raise BadInput('[rewards] is empty: add one, such as math = 1.0 or "rewards.py:correct" = 1.0')
        if recipe.eval.rewards == {} and not recipe.can_pay_itself:
            raise BadInput(
                "eval.rewards is empty: name a reward, or leave it out to use the training rewards"
            )
    if env_class := built_in_class(recipe.env):
        env_class.check_rewards(recipe, is_offline)
    for key in () if is_offline else [*recipe.rewards, *(recipe.eval.rewards or {})]:
        reward_class = built_in_reward(key)
        if reward_class and reward_class.needs_env not in (None, recipe.env):
            raise BadInput(f'the reward `{key}` needs env = "{reward_class.needs_env}"')


@contextmanager
def naming(place: str | None) -> Iterator[None]:
    """Puts the place, if there is one, before any BadInput that is raised inside."""
    try:
        yield
    except BadInput as error:
        if place is None:
            raise
        raise BadInput(f"{place}: {error}") from None


def naming_stage(recipe: Recipe, number: int) -> AbstractContextManager[None]:
    return naming(f"stages.{number}" if recipe.stages else None)
