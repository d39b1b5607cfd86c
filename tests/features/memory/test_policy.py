"""The memory policy against the plain model, run one interaction at a time."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from sapwood.config.reading import read_recipe
from sapwood.engines.local import LocalSampler
from sapwood.episode import Episode, Task
from sapwood.errors import BadInput
from sapwood.features.memory.actor import TaskWithMemory
from sapwood.features.memory.associative import AssociativeWriter
from sapwood.features.memory.engine import MemoryEngine
from sapwood.features.memory.layers import Shape
from sapwood.features.memory.replay import Replay
from sapwood.features.memory.slots import Slots
from sapwood.models.base import episode_logprobs
from sapwood.models.loading import blocks
from sapwood.policies.base import make_spec
from sapwood.rollout.actor import ConversationOptions
from support import tiny


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


OPENING = [
    {"role": "system", "content": "Be brief"},
    user("a is 1"),
    assistant("ok"),
    user("b is 22"),
    user("a?"),
]
OBSERVATIONS = [OPENING, [user("b?")], [assistant("22"), user("c is 3"), user("c?")]]


class Rig:
    def __init__(self, model, trained=True, kind="gated", **settings):
        memory = {"slots": 48, "width": 8, "kind": kind}
        recipe = read_recipe(None, model=model, policy="memory", device="cpu", memory=memory, **settings)
        spec = make_spec(recipe.with_settings(rollout={"max_tokens": 3}))
        self.policy, self.window = spec.load(), spec.actors
        self.slots, self.plain = self.policy.model.memory, tiny.plain_model(model)
        for weight in self.slots.read.parameters() if trained else ():
            if not weight.any():
                std = 1 if kind == "gated" else 0.1
                torch.nn.init.normal_(weight, std=std, generator=torch.Generator().manual_seed(0))
        self.sampler = LocalSampler(self.policy, 2, new_engine=MemoryEngine)

    def play(self, starts):
        async def ask(request):
            return await self.sampler.submit([request])[0]

        async def one(seed, start):
            task = Task("row", "") if start is None else TaskWithMemory("row", "", memory=start)
            actor = self.window.new(task, ConversationOptions(), ask, seed, False)
            return Episode(task, tuple([(await actor.act(seen))[0] for seen in OBSERVATIONS]))

        async def together():
            return await asyncio.gather(*(one(*pair) for pair in enumerate(starts)))

        return asyncio.run(together())

    def reference(self, episode, start):
        """From the texts, with no padding, batches or sharing."""
        words, first = tiny.tokenizer(), episode.turns[0].decisions.tolist()
        said = first[:-1] if first[-1] == tiny.END else first
        encode = lambda text: words.encode(text, add_special_tokens=False)  # noqa: E731
        writes = [
            ["a is 1<|end|>ok", "b is 22<|end|>"],
            [encode("a?<|end|>") + said],
            ["b?<|end|>22", "c is 3<|end|>"],
        ]
        memory, found = torch.zeros(1, 48, 8) if start is None else torch.tensor(start)[None], []
        for turn, texts, query in zip(episode.turns, writes, ["a?", "b?", "c?"], strict=True):
            for text in texts:
                ids = torch.tensor([encode(text) if isinstance(text, str) else text])
                real = torch.ones_like(ids, dtype=torch.bool)
                encoded = self.slots.write.encode(self.plain.get_input_embeddings()(ids), real)
                memory = self.slots.write(memory, *encoded, real)
            shown = words.apply_chat_template(
                [OPENING[0], user(query)], add_generation_prompt=True, tokenize=False
            )
            with self.slots.reading(
                self.plain.get_input_embeddings(), blocks(self.plain), memory, [encode(shown)]
            ):
                found.append(tiny.plain_logprobs(self.plain, encode(shown), turn.decisions))
        return torch.cat(found)


KINDS = ["gated", "associative"]
STARTS = [None, None, np.random.default_rng(0).uniform(-1, 1, (48, 8)).astype(np.float32)]


@pytest.fixture
def matching(monkeypatch):
    """An associative memory answers about half as strongly to any prompt, as it does to a real match."""
    monkeypatch.setattr("sapwood.features.memory.associative._MATCH_RANGE", (-1.0, 1.0))


@pytest.mark.usefixtures("matching")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("architecture", ["llama", "experts", "gemma", "gpt2", "hybrid", "alibi", "own_head"])
def test_sampler_and_replay_give_the_references_logprobs_with_inherited_memory_too(
    models, architecture, kind
):
    rig = Rig(models(architecture), kind=kind)
    episodes = rig.play(STARTS)
    for episode, start, replayed in zip(
        episodes, STARTS, episode_logprobs(rig.policy, episodes), strict=True
    ):
        expected = rig.reference(episode, start).detach().numpy()
        np.testing.assert_allclose(replayed, expected, atol=1e-4)
        np.testing.assert_allclose(np.concatenate([t.logprobs for t in episode.turns]), expected, atol=1e-4)
    assert np.abs(rig.reference(episodes[2], None).detach().numpy() - expected).max() > 2e-3


@pytest.mark.usefixtures("matching")
@pytest.mark.parametrize(("pack_tokens", "recompute"), [(1, False), (4096, False), (4096, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_reach_every_weight_of_the_writer_and_are_the_references(
    models, pack_tokens, recompute, kind
):
    rig = Rig(models(), kind=kind, update={"pack_tokens": pack_tokens})
    episodes, weights = rig.play(STARTS), list(rig.slots.parameters())
    total = sum(rig.reference(*pair).sum() for pair in zip(episodes, STARTS, strict=True))
    expected = torch.autograd.grad(total, weights)
    if recompute:
        rig.policy.recompute_activations()
    packs = rig.policy.pack(episodes)
    assert len(packs) == (3 if pack_tokens == 1 else 1)
    for pack in packs:
        rig.policy.score(pack).logprobs.sum().backward()
    for weight, gradient in zip(weights, expected, strict=True):
        assert gradient.abs().max() > 0
        torch.testing.assert_close(weight.grad, gradient, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 2}}, {"kind": "associative"}])
def test_an_untrained_adapter_changes_nothing(models, settings):
    rig = Rig(models(), trained=False, **settings)
    (episode,) = rig.play(STARTS[2:])
    plain = [
        tiny.plain_logprobs(rig.plain, turn.payload["context"], turn.decisions) for turn in episode.turns
    ]
    np.testing.assert_allclose(
        episode_logprobs(rig.policy, [episode])[0], torch.cat(plain).detach(), atol=1e-5
    )


def test_attempts_that_began_alike_share_their_work_and_a_pair_restarts_its_memory(models):
    rig = Rig(models())
    one, other = rig.play(STARTS[1:])
    assert rig.policy.pack([one, replace(one)])[0].size == rig.policy.pack([one])[0].size
    (joined,) = episode_logprobs(rig.policy, [Episode(one.task, (*other.turns, *one.turns))])
    np.testing.assert_allclose(joined, np.concatenate(episode_logprobs(rig.policy, [other, one])), atol=1e-5)


@torch.no_grad()
def test_memory_stays_bounded_over_a_thousand_turns_whatever_the_weights():
    torch.manual_seed(0)
    slots, replay = Slots(Shape(3, 8, 1), torch.zeros(20, 8), 8), Replay()
    for weight in slots.parameters():
        weight.mul_(30)
    states = [replay.start(None)]
    for text in np.random.default_rng(0).integers(20, size=(1000, 5)).tolist():
        states.append(replay.write(states[-1], [text]))
    memories = replay.run(slots, torch.nn.Embedding(20, 8), states, torch.device("cpu"))
    assert memories.shape == (1001, 3, 8) and 0.5 < memories.abs().max() <= 8**0.5
    assert not torch.equal(memories[-1], memories[-20])


@torch.no_grad()
def test_an_associative_write_is_the_delta_rule_applied_to_one_key_after_another():
    torch.manual_seed(0)
    writer = AssociativeWriter(Shape(6, 4), torch.randn(50, 16))
    is_token = torch.arange(9) < torch.tensor([[9], [3]])
    embedded, start = torch.randn(2, 9, 16), torch.randn(2, 6, 4)
    written = writer(start, *writer.encode(embedded, is_token), is_token)
    for row, length in enumerate((9, 3)):
        encoded, strengths = writer.encode(embedded[row : row + 1, :length], is_token[:1, :length])
        expected = start[row].double()
        for entry, strength in zip(encoded[0].double(), strengths[0], strict=True):
            key, value = entry[:6], entry[6:]
            expected += strength * torch.outer(key, value - key @ expected)
        torch.testing.assert_close(written[row], expected.float())


@torch.no_grad()
def test_untrained_an_associative_memory_leads_from_each_token_to_the_next_after_a_thousand_turns():
    torch.manual_seed(0)
    table = torch.randn(500, 128) + 3 * torch.randn(128)  # Real embeddings have such a common part.
    writer = AssociativeWriter(Shape(128, 64), table)
    memory, is_token = torch.zeros(1, 128, 64), torch.ones(1, 8, dtype=torch.bool)
    for _ in range(1000):
        text = torch.randperm(500)[:8]
        memory = writer(memory, *writer.encode(table[text][None], is_token), is_token)
    following = writer.keys(table[text][None])[0, 0] @ memory[0]
    logits = following @ writer.value_projection @ torch.nn.functional.layer_norm(table, [128]).T
    assert logits.argmax(1)[:-1].tolist() == text[1:].tolist()


def test_an_associative_memory_matches_a_prompt_only_if_it_was_told_of_its_tokens():
    torch.manual_seed(0)
    table, is_token = torch.randn(500, 256), torch.ones(1, 3, dtype=torch.bool)
    writer = AssociativeWriter(Shape(256, 64), table)
    memory = writer(torch.zeros(1, 256, 64), *writer.encode(table[None, :3], is_token), is_token)
    _, matches = writer.recall(
        memory.expand(41, -1, -1), table[: 41 * 3].view(41, 3, -1), is_token.expand(41, -1)
    )
    assert matches.flatten().tolist() == [1] + [0] * 40 and not matches.requires_grad


def test_an_empty_associative_memory_changes_nothing_even_when_trained(models):
    rig, prompt = Rig(models(), kind="associative"), [5, 6, 7]
    expected = tiny.plain_logprobs(rig.plain, prompt, [8, 9])
    with rig.slots.reading(
        rig.plain.get_input_embeddings(), blocks(rig.plain), torch.zeros(1, 48, 8), [prompt]
    ):
        assert torch.equal(tiny.plain_logprobs(rig.plain, prompt, [8, 9]), expected)


def test_more_reads_than_blocks_are_refused(models):
    with pytest.raises(BadInput, match=r"memory.reads: the model has only 2 blocks"):
        make_spec(read_recipe(None, model=models(), policy="memory", memory={"reads": 3})).load()
