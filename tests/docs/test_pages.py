"""The docs' links and paths lead somewhere, and the index lists every page."""

import re

import pytest

from support.pages import PAGES, ROOT, prose


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.+)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_paths_in_the_repository_exist(page):
    paths = re.findall(r"(?<![\w/.])(?:src|tests|benchmarks|examples)/[\w/*.]*\w", page.read_text("utf-8"))
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = set(re.findall(r"\]\(([\w-]+\.md)", prose(index)))
    assert {page.name for page in index.parent.glob("*.md")} - listed == {index.name}
