"""top-p and top-k: the sampler against transformers' own warpers, and the learner against float64."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import sapwood
from sapwood.engines.base import Request
from sapwood.engines.decoding import SequenceState, extend
from sapwood.episode import Group
from support import runs, tiny
from support.batches import objective, policy_for, random_groups, sgd_step
from support.outside import say


def sampled(logits, seeds, temperature=1.0, **options):
    states = [SequenceState(Request(np.array([1]), 1, temperature, seed, **options), str) for seed in seeds]
    extend(states, logits.expand(len(states), -1), 0)
    return [state.reply() for state in states]


def test_by_hand():
    replies = sampled(torch.tensor([0.2, 0.5, 0.3]).log(), range(4000), top_k=512, top_p=0.7)
    counts = Counter(int(reply.tokens[0]) for reply in replies)
    assert counts.keys() == {1, 2} and counts[1] / 4000 == pytest.approx(0.625, abs=0.025)
    assert {round(float(np.exp(reply.logprobs[0])), 4) for reply in replies} == {0.625, 0.375}


@pytest.mark.parametrize("seed", range(20))
def test_the_kept_set_is_that_of_transformers(seed):
    random = np.random.default_rng(seed)
    logits = torch.tensor(random.normal(size=(1, 60)) * 3, dtype=torch.float32)
    temperature, top_k, top_p = random.uniform(0.5, 1.5), int(random.integers(2, 80)), random.uniform(0.3, 1)
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits.double() / temperature))[0]
    (reply,) = sampled(logits, [seed], temperature, top_k=top_k, top_p=top_p)
    assert sorted(reply.payload["kept"]) == warped.isfinite().nonzero()[:, 0].tolist()
    assert reply.logprobs[0] == pytest.approx(warped.log_softmax(0)[reply.tokens[0]].item(), abs=1e-5)


def test_greedy_rows_share_a_pass_and_logits_that_are_not_finite_end_a_reply():
    requests = [Request(np.array([1]), 9, temperature, 0, top_k=2) for temperature in (1.0, 0.0, 1.0)]
    states = [SequenceState(request, str) for request in requests]
    extend(states, torch.tensor([[0.0, 50, 0], [0, 0, 1], [torch.nan] * 3]), 0)
    assert [state.tokens[-1] for state in states[:2]] == [1, 2]
    assert [state.stopped for state in states] == [False, False, True]


def test_the_gradient_is_that_of_the_truncated_policy(models):
    plain, random = tiny.plain_model(models()).double(), np.random.default_rng(0)
    groups = []
    for group in random_groups():
        rewards = torch.tensor([one.reward for one in group.episodes], dtype=torch.float64)
        episodes = []
        for one, advantage in zip(group.episodes, (rewards - rewards.mean()) / rewards.std(), strict=True):
            turns = []
            for turn in one.turns:
                context = turn.payload["context"].tolist()
                logits = plain(torch.tensor([context + turn.decisions.tolist()])).logits[
                    0, len(context) - 1 :
                ]
                kept = [
                    np.unique([token, *random.integers(200, size=random.integers(5))])
                    for token in turn.decisions
                ]
                rows = zip(logits, turn.decisions, kept, strict=False)
                logprobs = torch.stack([row[token] - row[tokens].logsumexp(0) for row, token, tokens in rows])
                (-advantage * logprobs.sum() / one.length / 15).backward()
                payload = {"kept": np.concatenate(kept), "kept_counts": np.array(list(map(len, kept)))}
                turns.append(
                    replace(turn, logprobs=logprobs.detach().numpy(), payload=turn.payload | payload)
                )
            episodes.append(replace(one, turns=tuple(turns)))
        groups.append(Group(tuple(episodes)))
    gradient, metrics = sgd_step(policy_for(models(), pack_tokens=48), objective(), groups)
    expected = {f"model.{name}": weight.grad.float() for name, weight in plain.named_parameters()}
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=0)
    assert metrics["logprob_gap"] < 1e-5


@pytest.mark.parametrize("case", ["llama", "hybrid", "alibi", "agent"])
def test_the_ratio_starts_at_1_in_a_run(models, settings_for, case):
    changes = {"agent": lambda task, model: say(model, task.messages)["content"]}
    if case != "agent":
        changes = {"model": models(case)}
    rollout = {"top_p": 0.8, "top_k": 20, "temperature": 0.7}
    run = sapwood.train(**settings_for(steps=2, rollout=rollout, algorithm={"kl": 0.1}) | changes)
    first, second = runs.lines(run.path)
    assert first["logprob_gap"] < 1e-4 and second["logprob_gap"] < 1e-4 and first["kl"] < 1e-8
    assert first["entropy"] < np.log(20)  # Over the whole vocabulary it is about 5.


def test_a_server_is_refused(settings_for):
    with pytest.raises(sapwood.BadInput, match="a server does not"):
        sapwood.train(**settings_for(rollout={"top_p": 0.9}, engine={"name": "vllm"}))
