import json
import signal
import subprocess
import sys

import httpx
import pytest

from sapwood.errors import BadInput
from sapwood.runs.folder import RunFolder
from sapwood.runs.ledger import Account, Ledger
from sapwood.viewer import page, serve, write_page
from sapwood.viewer.reader import open_runs
from support.browser import serving
from support.made_up_run import turn, write_jsonl, write_run


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run")


def get(url, **options):
    return httpx.get(url, trust_env=False, **options)


def test_serve_announces_a_loopback_address_and_blocks_until_interrupted(run):
    code = "import sys, sapwood.viewer as v; v.serve(sys.argv[1:], 0, lambda url: print(url, flush=True))"
    with subprocess.Popen([sys.executable, "-c", code, run], stdout=subprocess.PIPE, text=True) as child:
        try:
            url = child.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:") and "<title>Sapwood" in get(url).text
        finally:
            child.send_signal(signal.SIGTERM)


def test_only_loopback_names_and_episode_files_are_served(run):
    (run.parent / "train-1.jsonl").write_text("private\n")
    with serving(run) as url:
        for host, status in {"localhost:9": 200, "example.test": 403, "localhost.example.test": 403}.items():
            assert get(url + "runs", headers={"Host": host}).status_code == status
        for name in ("..%2Fmanifest.json", "eval-1-x%2F..%2F..%2F..%2Ftrain-1.jsonl", "eval-1-%00.jsonl"):
            assert get(f"{url}runs/0/episodes/{name}").status_code == 400
        assert get(url + "runs/1/overview").status_code == get(url + "manifest.json").status_code == 404
        assert get(url + "runs/0/episodes/train-000001.jsonl").text.count("\n") == 8


@pytest.mark.parametrize(
    ("query", "steps"),
    [
        ({"text": 'ÉTÉ "😀"\nc:\\U'}, [2]),
        ({"text": "winter"}, []),
        ({"least": 2}, [2]),
        ({"most": 0, "stop": "length"}, []),
        ({"least": 2, "text": "plain"}, []),
        ({"only": "unscored"}, [3]),
        ({"only": "flat"}, [1, 3]),
        ({"only": "signal", "stop": "length"}, [2]),
        ({"from": 2, "text": "plain"}, [2, 3]),
    ],
)
def test_a_search_keeps_just_the_files_in_which_one_episode_meets_every_filter(tmp_path, query, steps):
    run = write_run(tmp_path / "run", steps=3)
    plain = {"group": 0, "reward": 0, "stop": "stop", "trained": True, "turns": [turn([], "plain", 1)]}
    odd = {"reward": 2.5, "stop": "length", "turns": [turn([], 'An été "😀"\nC:\\users', 1)]}
    for step, other in enumerate([{}, odd, {"reward": None}], 1):
        write_jsonl(run / f"episodes/train-{step:06d}.jsonl", [plain, plain | other])
    with serving(run) as url:
        assert get(url + "runs/0/search", params=query).json() == [f"train-{n:06d}.jsonl" for n in steps]
        assert get(url + "runs/0/search?least=many").status_code == 400


def test_bad_input_is_named(run, tmp_path):
    with pytest.raises(BadInput, match="not a run folder"):
        serve([tmp_path], 0, print)
    with serving(run) as url, pytest.raises(BadInput, match="cannot be used"):
        serve([run], httpx.URL(url).port, print)
    with pytest.raises(BadInput, match=r"must end in \.html"):
        write_page([run], run / "metrics.jsonl")


def test_runs_with_one_name_are_told_apart(tmp_path):
    paths = [write_run(tmp_path / parent / "run", steps=1) for parent in "ab"]
    assert [run.name for run in open_runs([*paths, paths[0]])] == ["a/run", "b/run"]


def test_a_torn_line_is_left_out_and_a_damaged_file_is_named(run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "rew')
    (run / "evals.jsonl").write_text("{oops\n")
    (run / "recipe.toml").write_text('url = "https://me:hunter2@judge.test/v1?key=abc"')
    overview = open_runs([run])[0].overview()
    assert [line["step"] for line in overview["metrics"]] == [1, 2, 3, 4, 5, 6]
    assert len(overview["problems"]) == 1 and "evals.jsonl line 1" in overview["problems"][0]
    assert overview["recipe"] == {"url": "https://***@judge.test/v1?***"}


def test_a_run_that_nobody_holds_is_not_shown_as_running(run):
    (run / "summary.json").write_text('{"status": "running"}')
    (reader,), folder = open_runs([run]), RunFolder(run)
    folder.lock()
    held, version = reader.overview()["status"], reader.version()
    folder.unlock()
    assert (held, reader.overview()["status"]) == ("running", "killed") and reader.version() != version


def test_the_ledger_is_followed_as_it_grows_and_never_written(run):
    (reader,), path = open_runs([run]), run / "ledger.jsonl"
    assert reader.ledger()["spent"] == Account.read(path).spent
    path.unlink()  # a new run in the same folder
    Ledger(path).try_reserve("judge", {"judge_tokens": 50})
    assert (reader.ledger()["spent"], reader.ledger()["reserved"]) == ({}, {"judge_tokens": 50})
    Ledger(path).spend("update", {"steps": 1})
    path.write_bytes(torn := path.read_bytes() + b'{"event": "spe')
    by_work = {"left open": {"judge_tokens": 50}, "update": {"steps": 1}}
    spent = {"judge_tokens": 50, "steps": 1}
    assert reader.ledger() == {
        "spent": spent,
        "reserved": {},
        "by_work": by_work,
        "forfeited": 1,
        "problem": None,
    }
    assert path.read_bytes() == torn


def test_a_standalone_page_spreads_its_room_over_the_whole_run(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "EMBEDDED_EPISODE_BYTES", 130_000)
    write_page([write_run(tmp_path / "run", steps=33)], tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text().split('id="embedded">')[1].split("</script>")[0]
    (run,) = json.loads(text)
    steps = {file["step"] for file in run["overview"]["files"] if file["set"] is None}
    assert {1, 17, 33} <= steps and len(json.dumps(run["episodes"])) <= 130_000
    assert run["overview"]["files_left_out"] == 33 + 7 - len(run["episodes"]) > 20
    assert len(run["overview"]["metrics"]) == 33
