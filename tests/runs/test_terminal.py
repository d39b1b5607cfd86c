import re

import pytest

from sapwood.runs.terminal import Terminal

STEP = {"step": 2, "seconds": 30, "reward": 0.5, "parts": {}, "length": 7, "optimizer_steps": 1}


@pytest.mark.parametrize("interactive", [False, True])
def test_a_step_shows_the_time_left_and_a_reply_that_stays_text(monkeypatch, capsys, interactive):
    for name, value in {"TTY_COMPATIBLE": int(interactive), "TERM": "xterm", "COLUMNS": 200}.items():
        monkeypatch.setenv(name, str(value))
    terminal = Terminal()
    terminal.show_step(STEP, 10, "[bold]hi[/bold] \x1b]0;title\x07 :smile:", 1.0)
    terminal.warn("[/oops] \x1b[2J")
    terminal.close()
    said = capsys.readouterr().err
    plain = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", said)
    assert "step 2/10  reward 0.500  length 7  30.0 s  0:04:00 left" in plain
    assert r"[bold]hi[/bold] \x1b]0;title\x07 :smile:" in plain and r"warning: [/oops] \x1b[2J" in plain
    assert "\x1b" not in plain and (said != plain) == interactive
