"""The docs' links lead somewhere, and their examples use settings that exist."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

from sapwood.config import parse
from sapwood.errors import BadInput
from sapwood.recipe import Recipe

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.+)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page):
    for language, code in FENCED.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            ast.parse(code)
        elif language == "toml":
            try:
                parse(Recipe, tomllib.loads(code), page.name)
            except BadInput as error:  # a fragment may lack what it needs, but it may hold nothing wrong
                assert re.search(r"needs|add that reward", str(error)), error
