"""The page shows a teacher's disagreements, and the curves of a mix's entries."""

import sapwood
from support import runs
from support.browser import serving


def test_a_teachers_marks_and_each_entrys_curves(page, models, settings_for):
    algorithm = {"name": "distill", "teacher": models(seed=1)}
    run = sapwood.train(**settings_for(steps=1, algorithm=algorithm, mix=[{"name": "one"}, {"name": "two"}]))
    with serving(run.path) as url:
        page.goto(url)
        page.locator("figure.card").first.wait_for()
        titles = page.locator("figure.card h3").all_inner_texts()
        assert {"Training reward: two", "Score on two", "KL to the teacher", "KL of each update"} <= set(
            titles
        )
        page.goto(url + "#tab=episodes")
        page.locator(".disagreed").first.wait_for()
        first_group = [one for one in runs.episodes(run.path) if one["group"] == 0]
        marks = [
            piece for one in first_group for piece in one["turns"][0]["teacher"] if isinstance(piece, list)
        ]
        assert page.locator(".disagreed").count() == len(marks)
        assert page.locator(".disagreed sub").count() == sum(token != choice for token, _, choice in marks)
