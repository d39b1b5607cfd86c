"""What needs no cluster to be tested."""

import importlib.util
import pickle
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sapwood
from sapwood.cluster import code
from sapwood.cluster.worker_group import WorkerHandle
from sapwood.cluster.worker_setup import turns
from sapwood.errors import BadInput
from sapwood.learner.fsdp import deal
from support.batches import policy_for, random_groups


@given(st.lists(st.integers(1, 2048), min_size=1, max_size=40), st.integers(1, 8))
def test_every_pack_is_dealt_once_and_no_rank_is_a_pack_ahead(sizes, ranks):
    hands = deal(sizes, ranks)
    assert len({len(hand) for hand in hands}) == 1
    assert sorted(index for hand in hands for index in hand if index is not None) == list(range(len(sizes)))
    loads = [sum(sizes[index] for index in hand if index is not None) for hand in hands]
    assert max(loads) - min(loads) <= max(sizes)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_trees_are_balanced_by_tokens_when_nothing_divides(models, ranks):
    episodes = [one for group in random_groups(prompts=13, attempts=7) for one in group.episodes]
    sizes = [pack.size for pack in policy_for(models(), pack_tokens=200).pack(episodes, ranks)]
    loads = [sum(sizes[index] for index in hand if index is not None) for hand in deal(sizes, ranks)]
    assert max(loads) < 1.2 * min(loads)


def test_workers_on_one_node_load_a_large_model_in_turns():
    members = [WorkerHandle(str(n), True, False, {}, node=node) for n, node in enumerate("aaabb")]

    def names(file_bytes):
        return [
            "".join(m.name for m in turn) for turn in turns(members, dict.fromkeys(members, 1200), file_bytes)
        ]

    assert (names(10), names(100), names(1000)) == (["01234"], ["0134", "2"], ["03", "14", "2"])


def test_code_runs_from_memory_once_its_files_are_gone(tmp_path):
    files = {
        "my.rewards.py": "def score():\n    from far_kit.inner import deep\n    return deep.N, __file__\n",
        "far_kit/inner/__init__.py": "",
        "far_kit/inner/deep.py": "from ..base import BASE\nN = BASE + 2\n",
        "far_kit/base.py": "BASE = 40\n",
        "unrelated.py": "raise SystemExit\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    reference = code.by_module(f"{tmp_path}/my.rewards.py:score")
    sources = code.gather()
    assert not {"unrelated", "torch", "json", "pytest", "sapwood", "__main__"} & set(sources)
    for name in files:
        (tmp_path / name).unlink()
    program = (
        "import pickle, sys; from sapwood.cluster.code import SourceImporter;"
        "from sapwood.utils.usercode import load_object;"
        "sys.meta_path.insert(0, SourceImporter(pickle.load(sys.stdin.buffer)));"
        "print(*load_object(sys.argv[1])())"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, reference],
        input=pickle.dumps(sources),
        capture_output=True,
        timeout=120,
    )
    assert result.stdout.decode().strip() == f"42 {tmp_path}/my.rewards.py", result.stderr.decode()


def test_too_much_code_is_refused(monkeypatch):
    monkeypatch.setattr(code, "MOST_BYTES", 100)
    with pytest.raises(BadInput, match="the most that is sent to workers"):
        code.gather()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cluster": {"address": "ray://127.0.0.1:10001"}}, "cluster.address: must be"),
        ({"cluster": {"sampler_restarts": 1}}, "`sampler_restarts` needs `samplers`"),
        ({"cluster": {}, "device": "cuda:1"}, "Ray deals out the GPUs"),
        ({"cluster": {"samplers": 3}, "rollout": {"max_envs": 2}}, "rollout.max_envs: must be at least 3"),
    ],
)
def test_bad_settings_are_refused_before_ray_starts(settings_for, changes, message):
    with pytest.raises(BadInput, match=message):
        sapwood.train(**settings_for(**changes))


def test_an_address_where_nothing_answers_fails_at_once(settings_for):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(BadInput, match=f"cluster.address: nothing answers at {address}"):
            sapwood.train(**settings_for(cluster={"address": address}))


def test_without_ray_the_install_line_is_given(settings_for, monkeypatch):
    real = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: real(name, *rest) if name != "ray" else None
    )
    with pytest.raises(BadInput, match=r'\[cluster\] needs the `ray` extra.*pip install "sapwood\[ray\]"'):
        sapwood.train(**settings_for(cluster={"learners": 2}))
