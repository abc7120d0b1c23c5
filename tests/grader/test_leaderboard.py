"""The leaderboard, in a real browser."""

import pytest

from evaluator.grader import leaderboard
from evaluator.grader.database import State, Submission
from evaluator.judging.results import JUDGE_VERSION
from evaluator.rules.ranges import GAMES

pytestmark = pytest.mark.slow

HTML_INJECTION = "<script>document.title='ran'</script><img src=x>\"'&amp;"
SCORES = {"Zebras": 0.6, HTML_INJECTION: 0.2, "ants": -0.05, "Bees": 0.2}


@pytest.fixture
def page(grader, browser_page):
    tracks = ["sample-efficiency", "generalization"]
    grader.configure({"games": "all", "steps": 8e6}, tracks=tracks, title=HTML_INJECTION)
    with grader.folder.transaction() as records:
        for i, (name, value) in enumerate(SCORES.items()):
            games = dict.fromkeys(GAMES, value) | {"maze": 10.0 - i}
            result = {"value": value, "low": value - 0.01, "high": value + 0.01, "games": games}
            result["runs"] = {game: [value - 0.05, value + 0.05] for game in GAMES}
            result["judge_versions"] = [1 if name == "Bees" else JUDGE_VERSION]
            stored = dict.fromkeys(tracks, result | {"failures": []})
            team = records.add_team(name, str(i)).id
            records.save(
                Submission(team, 1, HTML_INJECTION, "", "", 0, state=State.SCORED, tracks=stored)
            )
        leaderboard.write(grader.folder, records, grader.folder.settings(), 1)

    browser_page.goto((grader.path / "public/index.html").as_uri())
    yield browser_page
    assert len(browser_page.requests) == 1


def teams(page, track="sample-efficiency"):
    cells = page.locator(f"#{track} tbody th").all_inner_texts()
    return [text.split("\n")[0] for text in cells]


def test_teams_are_ranked_with_published_ppo_and_sortable_by_any_column(page):
    ranked = ["Zebras", "Published PPO", HTML_INJECTION, "Bees", "ants"]
    assert teams(page) == teams(page, "generalization") == ranked
    assert page.title().startswith(HTML_INJECTION) and page.locator("img").count() == 0
    assert page.locator("#generalization td:first-child").all_inner_texts() == list("1–224")
    assert page.locator(".published .score").all_inner_texts() == ["0.388", "0.240"]
    assert page.locator(".score").first.inner_text() == "0.600\n0.590 to 0.610"
    assert page.locator("#generalization tr", has_text="judge version 1").count() == 1
    scores = page.locator("#generalization tr:not(.published) .score").all_inner_texts()
    assert ["lead within noise" in each for each in scores] == [False, True, False, False]
    assert "training score at 8,000,000 steps" in page.locator(".published").first.inner_text()

    def sorted_by(heading):
        page.locator("#sample-efficiency").get_by_role("button", name=heading).click()
        return teams(page)

    assert sorted_by("maze") == [*SCORES, "Published PPO"]  # Numeric order: 10 before 9.
    assert sorted_by("maze") == ["Published PPO", *reversed(SCORES)]
    assert sorted_by("Team") == [HTML_INJECTION, "ants", "Bees", "Published PPO", "Zebras"]
    assert sorted_by("#") == ["Zebras", HTML_INJECTION, "Bees", "ants", "Published PPO"]
    assert teams(page, "generalization") == ranked


def test_on_a_phone_the_score_is_visible_and_the_team_column_is_sticky(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    score = page.locator(".score").first.bounding_box()
    assert score["x"] + score["width"] <= 360
    page.locator(".scroll").first.evaluate("table => table.scrollLeft = 900")
    assert page.locator(".score").first.bounding_box()["x"] < 0
    assert 0 <= page.locator("tbody th").first.bounding_box()["x"] < 40
