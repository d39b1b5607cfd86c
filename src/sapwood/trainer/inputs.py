"""Everything that a recipe names, read and checked before the weights load."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from sapwood.config.recipe import Recipe
from sapwood.data.demonstrations import Exchange, conversations, scripted_replies
from sapwood.data.file_lists import is_file_list
from sapwood.data.preferences import is_pair
from sapwood.data.splits import overlaps
from sapwood.data.tasks import TaskSets, load_tasks
from sapwood.envs.catalog import BUILT_IN, built_in, env_maker, find_env, find_tools
from sapwood.envs.chat import row_tools
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.features.search.teacher import Teacher
from sapwood.rewards.scorer import Scorer
from sapwood.runs.hashes import hash_value
from sapwood.runs.ledger import Ledger
from sapwood.trainer.env_identity import env_identity
from sapwood.utils.background import BackgroundLoop

_TASKS_WITHOUT_DATA = 1024
_HELD_OUT_WITHOUT_DATA = 64


class StageRewards:
    """A recipe's scorers, with the event loop that they run on and the ledger that they charge."""

    def __init__(self, recipe: Recipe, stack: ExitStack, before: "StageRewards | None" = None) -> None:
        """All stages share the loop and the ledger of the one `before`."""
        self.recipe, self._stack = recipe, stack
        self.background: BackgroundLoop = before.background if before else BackgroundLoop()
        self.ledger: Ledger = before.ledger if before else Ledger(budget=recipe.budget)
        if before is None:
            stack.callback(self.background.close)
        self.scorer = self._open(recipe.rewards)
        self.eval_scorer = self.scorer if recipe.eval.rewards is None else self._open(recipe.eval.rewards)

    def _open(self, rewards: Mapping[Any, Any]) -> Scorer:
        scorer = Scorer(rewards, sandbox=self.recipe.sandbox, ledger=self.ledger, turns=self.recipe.max_turns)
        self._stack.callback(lambda: self.background.run(scorer.close()))
        return scorer

    def check_tasks(self, scorer: Scorer, tasks: Sequence[Task]) -> None:
        if tasks:
            scorer.check_tasks(tasks)
            self.background.run(scorer.prepare(tasks))

    def set_step(self, step: int) -> None:
        """For rewards that read TRL's `trainer_state`."""
        for scorer in (self.scorer, self.eval_scorer):
            scorer.progress.global_step, scorer.progress.max_steps = step, self.recipe.steps
            scorer.progress.epoch = self._passes(step)
            scorer.progress.num_train_epochs = math.ceil(self._passes(self.recipe.steps))

    def _passes(self, steps: int) -> float:
        """Over the training tasks, of which there are none here."""
        return 0.0

    def fingerprint(self) -> dict[str, str]:
        own = self.eval_scorer.fingerprint() if self.eval_scorer is not self.scorer else {}
        return self.scorer.fingerprint() | {f"eval.{name}": digest for name, digest in own.items()}


class StageInputs(StageRewards):
    """The tasks, rewards and environment. Reading them needs no model, so mistakes in them show at once."""

    def __init__(self, recipe: Recipe, stack: ExitStack, before: "StageInputs | None" = None) -> None:
        if recipe.model is None and recipe.policy != "control":
            raise BadInput("model is missing: name a model on the Hugging Face Hub, or a folder")
        algorithm = recipe.algorithm
        demonstrated = algorithm.name == "sft" and algorithm.min_reward is None
        if not demonstrated and algorithm.name != "dpo":
            _check_rewards(recipe)
        elif recipe.env == "recall":
            _check_own_rewards(recipe)
        for name in recipe.data.extra_eval:
            if not re.fullmatch(r"[\w .-]{1,100}", name):  # it becomes part of a file's name
                raise BadInput(f"data.extra_eval: `{name}` may hold only letters, digits, spaces and . - _")
        super().__init__(recipe, stack, before)
        self.tasks: TaskSets = (
            before.tasks if before and _same_tasks(before.recipe, recipe) else read_tasks(recipe)
        )
        held_out = [task for tasks in self.tasks.held_out.values() for task in tasks]
        if recipe.eval.stops_early and not held_out:
            raise BadInput("eval.stop_at and eval.patience need held-out tasks")
        self.has_pairs = algorithm.name == "dpo" and any(map(is_pair, self.tasks.train))
        self.is_offline = demonstrated or self.has_pairs  # the rows hold the episodes, and nothing is played
        if algorithm.name == "dpo" and not self.has_pairs:
            _check_pairing(recipe)
        for task in self.tasks.train if algorithm.min_reward is not None else ():
            scripted_replies(task)
        # With nothing to score a reply, training on written episodes is judged by held-out likelihood.
        self.by_likelihood = self.is_offline and not self.eval_scorer.rewards and recipe.env is None
        self._built_in = own = built_in(recipe.env, recipe.env_options)
        if self.is_offline:
            for task in [*self.tasks.train, *held_out * self.by_likelihood]:
                self.conversations(task)
            self.check_tasks(self.eval_scorer, held_out)
        elif self.eval_scorer is self.scorer:
            self.check_tasks(self.scorer, [*self.tasks.train, *held_out])
        else:
            self.check_tasks(self.scorer, self.tasks.train)
            self.check_tasks(self.eval_scorer, held_out)
        self.tools = find_tools(recipe.tools, recipe.sandbox)
        self.new_env = env_maker(
            own or recipe.env,
            recipe.env_options,
            self.tools,
            recipe.rollout.timeout,
            recipe.policy != "control",
        )
        if own:
            own.check([*self.tasks.train, *held_out])
        self.teacher = self._open_teacher(before)
        self._env_identity = env_identity(recipe.model_copy(update={"teacher": None}))
        self.recipe = self._for_tasks(recipe)
        self.warnings = [*self.tasks.warnings, *self._never_reached()]

    def _for_tasks(self, recipe: Recipe) -> Recipe:
        """With the defaults that depend on the tasks filled in."""
        changes: dict[str, Any] = {}
        if recipe.epochs:
            changes["steps"] = -(-recipe.epochs * len(self.tasks.train) // recipe.rollout.prompts)
        if most := self._built_in and self._built_in.most_turns:
            if (turns := recipe.rollout.max_turns or most) < most:
                raise BadInput(f"rollout.max_turns: some tasks take {most} turns; leave it out")
            changes["rollout"] = recipe.rollout.model_copy(update={"max_turns": turns})
        return recipe.model_copy(update=changes)

    def _passes(self, steps: int) -> float:
        return steps * self.recipe.rollout.prompts / len(self.tasks.train)

    def epoch_of(self, step: int) -> int:
        """Counted from 0, for a step that is counted from 1 within the stage."""
        return (step - 1) * self.recipe.rollout.prompts // len(self.tasks.train)

    def _never_reached(self) -> Iterator[str]:
        if memory := self.recipe.memory:
            last = self.epoch_of(self.recipe.steps)
            starts = {f"unfreeze.{phase}": epoch for phase, epoch in memory.starts.items()}
            for key, epoch in (starts | {"reset_from": memory.reset_from}).items():
                if epoch > last:
                    yield f"memory.{key} has no effect: it starts at epoch {epoch}, and the last is {last}."

    def conversations(self, task: Task) -> list[list[Exchange]]:
        """Those that the row demonstrates."""
        own = None if self.has_pairs else self.shown_by_env(task)
        return [own] if own else conversations(task, self.recipe.data, self.has_pairs)

    def shown_by_env(self, task: Task) -> list[Exchange] | None:
        return self._built_in.demonstration(task) if self._built_in else None

    def _open_teacher(self, before: "StageInputs | None") -> Teacher | None:
        if (config := self.recipe.teacher) is None:
            return None
        if self.has_pairs:
            raise BadInput('[teacher] has no effect on pairs from a file; set teacher = "none"')
        if before and before.recipe.teacher == config:
            return before.teacher
        teacher = Teacher(config, self.ledger)
        self._stack.callback(lambda: self.background.run(teacher.close()))
        return teacher

    def basis(self, name: str) -> str:
        """A hash of a held-out set and of how it is played and scored. Scores compare only if it agrees."""
        played = [self._env_identity] if self._env_identity else []
        return hash_value([self.tasks.fingerprint[name], self.eval_scorer.fingerprint(), *played])

    def prompts(self) -> list[tuple[Task, list[dict[str, Any]]]]:
        """Every task, with the tools that its prompt shows, as far as that is known before it is played."""
        sets = [self.tasks.train, *self.tasks.held_out.values()]
        return [(task, self.tools_of(task)) for tasks in sets for task in tasks]

    def tools_of(self, task: Task) -> list[dict[str, Any]]:
        return [tool.schema for tool in self.tools] or row_tools(task)


def _check_rewards(recipe: Recipe) -> None:
    if not recipe.rewards and recipe.env is None:
        raise BadInput('[rewards] is empty: add one, such as math = 1.0 or "rewards.py:correct" = 1.0')
    if recipe.eval.rewards == {} and recipe.env is None:
        raise BadInput("eval.rewards is empty: name a reward, or leave it out to use the training rewards")
    _check_own_rewards(recipe)


def _check_own_rewards(recipe: Recipe) -> None:
    named = {**recipe.rewards, **(recipe.eval.rewards or {})}
    for name in ("search", "recall"):
        if recipe.env == name and not recipe.rewards:
            raise BadInput(f'[rewards] is empty, and env = "{name}" pays nothing itself: add {name} = 1.0')
        if name in named and recipe.env != name:
            raise BadInput(f'the reward `{name}` needs env = "{name}"')
    for name in ("exact", "f1", "math") if recipe.env == "recall" else ():
        if name in named:
            raise BadInput(f"the reward `{name}` would grade against a record's first answer; use `recall`")


def _check_pairing(recipe: Recipe) -> None:
    if not recipe.rewards and recipe.env is None:
        raise BadInput("DPO needs rows with `chosen` and `rejected`, or [rewards] to rank its own attempts")
    _check_rewards(recipe)
    if recipe.rollout.group_size < 2 and not recipe.teacher:
        raise BadInput("rollout.group_size: must be at least 2: DPO pairs a group's best and worst attempt")


@contextmanager
def naming_stage(recipe: Recipe, number: int) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        if not recipe.stages:
            raise
        raise BadInput(f"stages.{number}: {error}") from None


def read_inputs(recipe: Recipe, stack: ExitStack) -> list[StageInputs]:
    """Of every stage, so that a mistake in the last shows before the first has run."""
    found: list[StageInputs] = []
    for number, stage in enumerate(recipe.each_stage()):
        with naming_stage(recipe, number):
            inputs = StageInputs(stage, stack, found[-1] if found else None)
        for earlier in {id(one.tasks): one.tasks for one in found if one.tasks is not inputs.tasks}.values():
            if stage.data.train is not None:
                inputs.warnings += overlaps(earlier.train, inputs.tasks.held_out, None)
        found.append(inputs)
    for unit in sorted(set(found[0].ledger.caps) - found[0].ledger.metered):
        found[0].warnings.append(
            f"budget.{unit} has no effect: no judge or teacher of this recipe spends it."
        )
    return found


def _same_tasks(one: Recipe, other: Recipe) -> bool:
    """Python rows are compared by identity, since an iterator can be read only once."""
    pairs = zip(vars(one.data).items(), vars(other.data).values(), strict=True)
    sources = ("train", "eval", "extra_eval")
    alike = all(a is b or ((key not in sources or _names(a)) and a == b) for (key, a), b in pairs)
    return alike and one.env is other.env


def _names(source: Any) -> bool:
    if isinstance(source, dict):
        return all(map(_names, source.values()))
    return isinstance(source, str) or is_file_list(source)


def read_tasks(recipe: Recipe) -> TaskSets:
    if recipe.data.train is not None or recipe.env is None:
        return load_tasks(recipe.data, need_prompt=recipe.env is None)
    # The environment makes its own problems, from each task's seed.
    prompt = [*recipe.data.opening, {"role": "user", "content": ""}]
    if recipe.env in list(BUILT_IN):  # its own tasks, whose held-out ones differ by more than a seed
        train, held_out = find_env(recipe.env).tasks(prompt)
        held_out = held_out[: recipe.data.eval_limit] if recipe.data.eval_fraction else []
        return TaskSets(train, {"held_out": held_out} if held_out else {}, [])
    count = min(_HELD_OUT_WITHOUT_DATA, recipe.data.eval_limit) if recipe.data.eval_fraction else 0
    held_out = [Task(f"held-out episode {number + 1}", prompt) for number in range(count)]
    train = [Task(f"episode {number + 1}", prompt) for number in range(_TASKS_WITHOUT_DATA)]
    return TaskSets(train, {"held_out": held_out} if held_out else {}, [])
