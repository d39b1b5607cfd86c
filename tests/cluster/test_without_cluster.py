"""The tests of the cluster code that do not need Ray to be running."""

import importlib.util
import pickle
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.exceptions import RayTaskError

import sapwood
from sapwood.cluster import code
from sapwood.cluster.worker import interface_with
from sapwood.cluster.worker_group import WorkerGroup, WorkerHandle
from sapwood.cluster.worker_setup import loading_rounds
from sapwood.errors import BadInput
from sapwood.learner.fsdp import deal
from support.batches import policy_for, random_groups


@given(st.lists(st.integers(1, 2048), min_size=1, max_size=40), st.integers(1, 8))
def test_every_micro_batch_goes_to_one_rank_and_loads_differ_by_at_most_one_of_them(sizes, ranks):
    by_rank = deal(sizes, ranks)
    assert len({len(own) for own in by_rank}) == 1
    assert sorted(index for own in by_rank for index in own if index is not None) == list(range(len(sizes)))
    loads = [sum(sizes[index] for index in own if index is not None) for own in by_rank]
    assert max(loads) - min(loads) <= max(sizes)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_trees_are_balanced_by_tokens_when_nothing_divides(models, ranks):
    episodes = [one for group in random_groups(prompts=13, attempts=7) for one in group.episodes]
    sizes = [batch.size for batch in policy_for(models(), pack_tokens=200).pack(episodes, ranks)]
    loads = [sum(sizes[index] for index in own if index is not None) for own in deal(sizes, ranks)]
    assert max(loads) < 1.2 * min(loads)


def test_workers_on_one_node_load_a_large_model_in_rounds():
    workers = [
        WorkerHandle(str(rank), is_learner=True, is_rollout_worker=False, resources={}, node=node)
        for rank, node in enumerate("aaabb")
    ]

    def names_by_round(model_bytes):
        rounds = loading_rounds(workers, dict.fromkeys(workers, 1200), model_bytes)
        return ["".join(worker.name for worker in together) for together in rounds]

    assert names_by_round(10) == ["01234"]
    assert names_by_round(100) == ["0134", "2"]
    assert names_by_round(1000) == ["03", "14", "2"]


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
    reference = code.as_module_reference(f"{tmp_path}/my.rewards.py:score")
    sources = code.collect_sources()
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
    monkeypatch.setattr(code, "MAX_SOURCE_BYTES", 100)
    with pytest.raises(BadInput, match="the most that is sent to workers"):
        code.collect_sources()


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


def test_an_unexpected_error_on_a_worker_is_reported_with_its_node_and_traceback():
    worker = WorkerHandle("sampler 0", False, True, {}, node="10.0.0.2")
    trace = "Traceback (most recent call last):\nRuntimeError: connection refused"
    error = RayTaskError("join", trace, RuntimeError("connection refused")).as_instanceof_cause()
    message = str(WorkerGroup([worker], 1).record_error(worker, "connecting", error))
    assert message.startswith("sampler 0 on 10.0.0.2 failed while connecting")
    assert "RuntimeError: connection refused" in message and "\x1b" not in message


def test_a_nodes_interface_is_found_by_its_address():
    assert interface_with("127.0.0.1") in ("lo", "lo0") and interface_with("192.0.2.77") is None
