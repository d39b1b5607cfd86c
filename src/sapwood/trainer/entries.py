"""The model's side of each entry of a stage's mix: its conversation, its agent and a teacher's hints.

A stage with no mix has one entry, whose name is None.
"""

from contextlib import ExitStack
from dataclasses import replace

from sapwood.algorithms.distill import Distill
from sapwood.episode import Group, Task
from sapwood.policies.base import PolicySpec, make_spec
from sapwood.policies.causal import as_language_model, served_chat
from sapwood.rollout.agent import Agent
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.env_agent import EnvAgent
from sapwood.rollout.hints import Hints
from sapwood.rollout.mix import MixActors, MixAgent
from sapwood.rollout.outside.opening import start_agent
from sapwood.trainer.inputs import StageInputs, naming


class Entries:
    def __init__(self, inputs: StageInputs, spec: PolicySpec) -> None:
        """Checks every entry's prompts, and adds any warnings to those of `inputs`."""
        self._inputs = inputs.entries
        self.specs = {name: make_spec(entry.recipe) if name else spec for name, entry in self._inputs.items()}
        algorithm = spec.recipe.algorithm
        self.hints = None
        if isinstance(algorithm, Distill) and (algorithm.hint or algorithm.teacher_system):
            self.hints = Hints(algorithm.hint, algorithm.teacher_system, self._chat_of)
        for name in self._inputs:
            place = f"mix.{name}" if name else None
            with naming(place):
                inputs.warnings += [f"{place}: {text}" if place else text for text in self._check_tasks(name)]
        self.max_turns = max(own.recipe.rollout.max_turns or 1 for own in self.specs.values())
        self._is_mix = bool(spec.recipe.mix)
        self.actors = spec.actors
        if self._is_mix:
            self.actors = MixActors({name: own.actors for name, own in self.specs.items()})

    def open_agent(self, stack: ExitStack) -> Agent:
        """Returns what plays the tasks of all entries, until `stack` is closed."""
        agents: dict[str | None, Agent] = {}
        for name, entry in self._inputs.items():
            spec = self.specs[name]
            if entry.program:
                chat = served_chat(spec, "`agent`")
                agents[name] = start_agent(entry.program, chat, spec.recipe, entry.background, stack)
            else:
                agents[name] = EnvAgent(entry.new_env, spec.recipe.rollout.max_turns or 1)
        return MixAgent(agents) if self._is_mix else agents[None]

    def demonstration(self, task: Task) -> Group:
        """Returns the episodes that the task's row holds."""
        spec = as_language_model(self.specs[task.source], "a demonstration")
        return spec.demonstrations(self._inputs[task.source].data).group(task)

    def _chat_of(self, task: Task) -> ChatSetup:
        return as_language_model(self.specs[task.source], "a teacher").actors

    def _check_tasks(self, name: str | None) -> list[str]:
        entry, spec = self._inputs[name], self.specs[name]
        if entry.program:
            served_chat(spec, "`agent`")
        warnings = spec.check_tasks(entry.data)
        if self.hints:
            hinted = []
            for task in entry.data.played_tasks:
                tools = entry.data.tools_of(task)
                prompt = self.hints.added_to(task.messages, replace(task, source=name), tools)
                hinted.append((replace(task, prompt=prompt), tools))
            as_language_model(spec, "a teacher").actors.check_prompts(hinted)
        return warnings
