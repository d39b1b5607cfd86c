"""Rules out episode files that cannot match the page's filters, far faster than the page can read them.

It errs on the side of keeping a file: the page reads each one that is kept, and has the last word.
"""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sapwood.errors import BadInput


def _folded(escaped: bytes) -> str:
    """JSON's escapes are among Python's, so its text can be searched without parsing it."""
    return escaped.decode("unicode_escape", errors="replace").lower()


def _without_turns(line: bytes) -> dict[str, Any]:
    """The turns are most of a line, and no filter but the text looks at them."""
    head, found, _ = line.partition(b', "turns": [')
    return json.loads((head + b"}" * bool(found)).decode())


def bound(filters: Mapping[str, str], key: str, otherwise: float) -> float:
    try:
        return float(filters.get(key, otherwise))
    except ValueError:
        raise BadInput(f"`{key}` must be a number") from None


class EpisodeFilter:
    def __init__(self, filters: Mapping[str, str]) -> None:
        self._text = _folded(json.dumps(filters.get("text", ""))[1:-1].encode()).strip()
        self._stop, self._only = filters.get("stop"), filters.get("only")
        self._least, self._most = bound(filters, "least", -math.inf), bound(filters, "most", math.inf)
        self._any_reward = not {"least", "most"} & set(filters)

    def may_match(self, content: bytes) -> bool:
        if self._text and self._text not in _folded(content):
            return False
        if self._any_reward and not self._stop and not self._only:
            return True
        try:
            return self._some_line_matches(content.splitlines())
        except (ValueError, LookupError, TypeError):  # the page says what is wrong with it
            return True

    def _some_line_matches(self, lines: list[bytes]) -> bool:
        episodes = list(map(_without_turns, lines))
        rewards: dict[int, set[float]] = defaultdict(set)
        for episode in episodes:
            rewards[episode["group"]] |= {episode["reward"]} - {None}
        return any(
            self._fits(episode, len(rewards[episode["group"]]) > 1) and self._text in _folded(line)
            for episode, line in zip(episodes, lines, strict=True)
        )

    def _fits(self, episode: Mapping[str, Any], has_signal: bool) -> bool:
        reward = episode["reward"]
        if not self._any_reward and (reward is None or not self._least <= reward <= self._most):
            return False
        kinds = {
            "signal": has_signal,
            "flat": not has_signal,
            "unscored": reward is None,
            "untrained": not episode["trained"],
        }
        return self._stop in (None, episode["stop"]) and kinds.get(self._only or "", True)
