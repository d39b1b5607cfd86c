"""Loading the user's own Python files, and overriding a recipe from Python."""

import sys

import pytest

from sapwood.config.reading import read_recipe
from sapwood.utils.usercode import load_object


@pytest.mark.parametrize("neighbour", ["own_prices.py", "own_prices/__init__.py"])
def test_each_file_imports_its_own_neighbours(tmp_path, monkeypatch, neighbour):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for price in (1, 2):
        folder = tmp_path / str(price)
        (folder / neighbour).parent.mkdir(parents=True)
        (folder / neighbour).write_text(f"PRICE = {price}")
        (folder / "colorsys.py").write_text("raise SystemExit('this hides an installed module')")
        (folder / "mine.py").write_text(
            "import colorsys\nfrom own_prices import PRICE\n"
            "def late():\n    import own_prices\n    return own_prices.PRICE"
        )
    for price in (1, 2, 1):
        file = tmp_path / str(price) / "mine.py"
        assert load_object(f"{file}:PRICE") == load_object(f"{file}:late")() == price
    del sys.modules["own_prices"]


def test_an_empty_section_changes_no_key():
    written = read_recipe("support")
    assert written.lora is not None
    assert read_recipe("support", rollout={}, lora={}, data={}) == written
    assert read_recipe(None, model="any", rewards=["math"], lora={}).lora is not None
