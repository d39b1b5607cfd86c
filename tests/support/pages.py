"""The docs, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def examples(page):
    """Each with its language, in the page's order."""
    return _FENCED.findall(page.read_text(encoding="utf-8"))
