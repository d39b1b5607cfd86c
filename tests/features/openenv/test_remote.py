"""Training against servers of the official package."""

import asyncio
import base64
import logging
import socket
import sys

import pytest
import torch
from safetensors.torch import load_file

import sapwood
from sapwood.envs.catalog import env_maker
from sapwood.episode import Stop, Task
from sapwood.features.openenv.package import load_package
from support import runs
from support.openenv_servers import (
    Adder,
    GenericEnvClient,
    Heard,
    Letters,
    Line,
    Move,
    Official,
    Place,
    Say,
    official,
    served,
    wait_until,
)
from support.scripts import WITH_TOOLS, Stage, play

REPLY = {"role": "assistant", "content": "abc"}


def seen(episode):
    later = [*(turn.observation for turn in episode.turns[1:]), episode.last_observation or []]
    return [message["content"] for messages in later for message in messages]


@pytest.fixture
def letters():
    with Official(Letters, Say, Heard, places=3) as server:
        yield server


def test_a_model_trains_on_the_servers_rewards_and_secrets_stay_out(
    letters, settings_for, models, capfd, caplog
):
    caplog.set_level(logging.INFO)
    url = letters.url.replace("://", "://me:hunter2@") + "/?token=swordfish"
    settings = settings_for(env=url, steps=2, rewards=[])
    settings["data"] = {"eval_limit": 2}
    run = sapwood.train(**settings)

    episodes = runs.episodes(run.path)
    on_server = {(f"Say {env.arguments['seed']}", *env.actions): env.paid for env in letters.made if env.paid}
    assert len(episodes) == 16 and len({episode["reward"] for episode in episodes}) > 1
    for episode in episodes:
        turns = episode["turns"]
        paid = on_server[turns[0]["observation"][0]["content"], *(one["action"]["content"] for one in turns)]
        assert [turn["reward"] for turn in turns] == paid and episode["reward"] == sum(paid)
    before, after = load_file(f"{models()}/model.safetensors"), runs.exported(run.path)
    assert any(not torch.equal(before[name], after[name]) for name in after)

    login = b"Basic " + base64.b64encode(b"me:hunter2")
    assert {(query, headers[b"authorization"]) for query, headers in letters.requests} == {
        ("token=swordfish", login)
    }
    written = (
        b"".join(runs.contents(run.path).values()) + "".join([*capfd.readouterr(), caplog.text]).encode()
    )
    assert b"hunter2" not in written and b"swordfish" not in written and b"advance together" not in written
    settings["env"] = url.replace("hunter2", "another")
    assert sapwood.train(**settings).status == "finished"  # a new password is not a new environment


def test_reset_gets_the_seed_options_and_row_and_the_model_sees_no_metadata(letters):
    task = Task("row 1", "Q", columns={"level": 2}, seed=7)
    episode = play(["ab"], task, env=letters.url, env_options={"level": 1, "size": 5})
    assert letters.made[0].arguments == {"seed": 7, "level": 2, "size": 5}
    assert episode.turns[0].observation == [{"role": "user", "content": "Q\n\nSay 7"}]


def test_other_actions_are_a_tool_and_refusals_are_observations():
    def act(way, cells):
        return f'<act>{{"way": "{way}", "cells": {cells}}}</act>'

    script = [act("right", 9), act("left", 1), "Hello", "<act>{</act>", act("right", 3), act("right", 2)]
    with Official(Line, Move, Place) as server:
        stage = Stage(script, env=server.url, max_turns=8)
        (episode,) = stage.play()
    prompt = stage.chat.template.decode(episode.turns[0].payload["context"].tolist())
    assert (
        '<act>{"way": "string", "cells": "integer"}</act> Moves along a line. way: One of: left, r' in prompt
    )
    assert seen(episode)[:3] == [
        "Error: cells: Input should be less than or equal to 3",
        "Error: there is a wall",
        "Error: act by calling the tool `act`.",
    ]
    assert "not valid JSON" in seen(episode)[3] and seen(episode)[4:] == ["at: 3", "at: 5"]
    assert (episode.reward, episode.stop) == (5, Stop.STOP)


def test_the_tools_of_an_mcp_server():
    def call(name, a):
        return f'<call>{{"name": "{name}", "arguments": {{"a": {a}, "b": 3}}}}</call>'

    script = [call("add", '"x"') + call("sub", 1), call("add", 2), "It is 5."]
    with Official(Adder, official.CallToolAction, official.CallToolObservation) as server:
        episode = play(script, Task("row 1", ""), env=server.url, template=WITH_TOOLS)
    assert episode.turns[0].observation[0]["content"] == "Add 2 and 3."
    wrong, unknown, right = seen(episode)
    assert wrong.startswith("Error:") and "integer" in wrong and "no tool `sub`" in unknown and right == "5"
    assert (episode.reward, episode.stop, len(episode.turns)) == (1, Stop.STOP, 3)


def test_episodes_queue_for_the_only_place_and_stay_in_step():
    with Official(Letters, Say, Heard) as server:
        stage = Stage(["ab"], env=server.url)
        assert [episode.reward for episode in stage.play(attempts=5)] == [1.5] * 5
        assert not stage.notices

        async def episode(env):
            await env.reset(Task("row 1", "Q"))
            step = await env.step(REPLY)
            await env.close()
            return step.reward

        async def all_at_once():
            new_env = env_maker(server.url, {}, [], 60)
            return await asyncio.gather(*(episode(new_env()) for _ in range(6)))

        assert asyncio.run(all_at_once()) == [1.125] * 6


def test_a_place_that_never_comes_leaves_the_episode_unscored():
    with Official(Letters, Say, Heard) as server, GenericEnvClient(server.url).sync() as other:
        other.reset()
        episode = play(["ab"], env=server.url, timeout=2)
    assert episode.reward is None and "other clients held all of its places" in episode.notes["error"]


def test_a_time_out_leaves_the_episode_unscored(letters):
    episode = play(["slow"], env=letters.url, timeout=2)
    assert episode.reward is None and "no answer within 2 s" in episode.notes["error"]
    assert [env.actions for env in letters.made] == [["slow"]]


def test_a_lost_connection_is_never_continued_on_fresh_state(letters):
    async def lose_it():
        env = env_maker(letters.url, {}, [], 60)()
        await env.reset(Task("row 1", "Q"))
        letters.drop_connections()
        await asyncio.to_thread(wait_until, lambda: env.inner._session._ws.close_code)
        with pytest.raises(ConnectionError, match=letters.url):
            await env.step(REPLY)
        await env.close()

    asyncio.run(lose_it())
    assert [env.actions for env in letters.made] == [[]]


def test_an_outage_leaves_episodes_unscored_and_names_no_secret():
    with Official(Letters, Say, Heard) as server:
        stage = Stage(["ab"], env=server.url.replace("://", "://me:hunter2@") + "?token=swordfish")
    first, second = stage.play(attempts=2)
    for episode in (first, second):
        note = episode.notes["error"]
        assert episode.reward is None and server.url.removeprefix("http://") in note
        assert "hunter2" not in note and "swordfish" not in note


def test_a_server_that_is_down_is_bad_input(settings_for):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}"
        settings = settings_for(env=f"http://me:hunter2@{place}")
        with pytest.raises(sapwood.BadInput, match=rf"no OpenEnv server answers at http://\*\*\*@{place}"):
            sapwood.train(**settings)
    assert not settings["out"].exists()


@pytest.mark.parametrize(
    "form", ["ftp://{}", "http://me:hun/ter2@{}", "http://me:hun ter2@{}", "http://{}#ter2"]
)
def test_a_malformed_url_is_not_repeated(letters, form):
    with pytest.raises(sapwood.BadInput, match="has the form") as error:
        env_maker(form.format(letters.url.removeprefix("http://")), {}, [], 60)
    assert "ter2" not in str(error.value)


def test_a_missing_extra_gives_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "openenv.core", None)
    with pytest.raises(sapwood.BadInput, match=r'pip install "sapwood\[openenv\]"'):
        load_package("This")


SHOP = """
import sapwood

class Shop:
    def __init__(self):
        self.tools = [self.price]

    def price(self, item: str) -> int:
        "Looks up a price."
        return len(item)

    def reset(self, task):
        return f"Buy {task.seed}"

    def step(self, action):
        if action["content"] == "crash":
            raise ValueError("out of order")
        return sapwood.Step("Again", {"words": 0.25})

    def outcome(self):
        return 2.0
"""


@pytest.mark.parametrize("template", [{}, {"template": WITH_TOOLS}], ids=["tags", "native"])
def test_through_sapwoods_own_server_an_episode_is_what_it_is_locally(tmp_path, template):
    (tmp_path / "served_shop.py").write_text(SHOP)
    shop, task = f"{tmp_path}/served_shop.py:Shop", Task("row 1", "", seed=4)
    call = (
        '<call>{"name": "price", "arguments": {"item": "tea"}}</call>' if template else "<price>tea</price>"
    )
    local = play([call, "one"], task, env=shop, **template)
    with served(shop, "rollout.max_turns=5") as url:
        remote = play([call, "one"], task, env=url, **template)
        crashed = play(["crash"], task, env=url, **template)
    assert remote.reward == local.reward == 3 and seen(remote) == seen(local) == ["3", *["Again"] * 4]
    assert remote.turns[-1].payload["context"].tolist() == local.turns[-1].payload["context"].tolist()
    assert crashed.reward is None and "out of order" in crashed.notes["error"]
