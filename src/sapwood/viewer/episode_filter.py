"""Rules out episode files that cannot match the page's filters, far faster than the page can read them.

It errs on the side of keeping a file: the page reads each one that is kept, and has the last word.
"""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sapwood.errors import BadInput

_TOOL_ERROR = b'"Error:'


def _searchable_text(escaped: bytes) -> str:
    """Unescapes raw JSON and lowers its case, so that it can be searched without being parsed."""
    return escaped.decode("unicode_escape", errors="replace").lower()


def _without_turns(line: bytes) -> dict[str, Any]:
    """Parses an episode's line up to its turns, which are most of it and which only the text filter needs."""
    head, turns_key, _ = line.partition(b', "turns": [')
    if turns_key:
        head += b"}"
    return json.loads(head.decode())


def number_filter(filters: Mapping[str, str], key: str, default: float) -> float:
    """Returns the value of a numeric filter, or the default. Raises BadInput if it is not a number."""
    try:
        return float(filters.get(key, default))
    except ValueError:
        raise BadInput(f"`{key}` must be a number") from None


class EpisodeFilter:
    """The page's filters: `text`, `stop`, `only`, and a reward or `part` from `least` to `most`."""

    def __init__(self, filters: Mapping[str, str]) -> None:
        # The text takes the same way through JSON as the files did, so that both are spelt alike.
        escaped_text = json.dumps(filters.get("text", ""))[1:-1]
        self._text = _searchable_text(escaped_text.encode()).strip()
        self._stop = filters.get("stop")
        self._only = filters.get("only")
        self._min_reward = number_filter(filters, "least", -math.inf)
        self._max_reward = number_filter(filters, "most", math.inf)
        self._part = filters.get("part")
        self._any_reward = not {"least", "most", "part"} & set(filters)

    def may_match(self, content: bytes) -> bool:
        """Returns False if no episode in a file with this content can match the filters."""
        if self._text and self._text not in _searchable_text(content):
            return False
        if self._only == "tool_error" and _TOOL_ERROR not in content:
            return False
        if self._any_reward and not self._stop and not self._only:
            return True
        try:
            return self._some_line_matches(content.splitlines())
        except (ValueError, LookupError, TypeError, AttributeError):
            return True  # A damaged file is kept, so that the page reports it.

    def _some_line_matches(self, lines: list[bytes]) -> bool:
        episodes = list(map(_without_turns, lines))
        group_rewards: dict[int, set[float]] = defaultdict(set)
        for episode in episodes:
            if episode["reward"] is not None:
                group_rewards[episode["group"]].add(episode["reward"])
        for episode, line in zip(episodes, lines, strict=True):
            has_signal = len(group_rewards[episode["group"]]) > 1
            if self._fits(episode, has_signal) and self._text in _searchable_text(line):
                return True
        return False

    def _is_within_bounds(self, value: float | None) -> bool:
        """Allows for rounding, since the page also matches a number as it shows it."""
        if value is None:
            return False
        rounding = abs(value) * (0.051 if abs(value) < 0.001 else 0.0051)
        return self._min_reward - rounding <= value <= self._max_reward + rounding

    def _fits(self, episode: Mapping[str, Any], has_signal: bool) -> bool:
        """Applies every filter but the text. `has_signal` says that the rewards in its group differ."""
        reward = episode["reward"]
        value = episode.get("parts", {}).get(self._part) if self._part else reward
        if not self._any_reward and not self._is_within_bounds(value):
            return False
        categories = {
            "signal": has_signal,
            "flat": not has_signal,
            "unscored": reward is None,
            "untrained": not episode["trained"],
        }
        return self._stop in (None, episode["stop"]) and categories.get(self._only or "", True)
