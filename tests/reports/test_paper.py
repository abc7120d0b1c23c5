"""`procgen-kit report`, on copies of a real run with known returns."""

import csv
import json
import shutil
import subprocess

import numpy as np
import pytest

from procgen_kit.reports.paper.methods import STEPS, Method
from procgen_kit.reports.paper.run_loader import RunLoader
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics

NAME_TO_ESCAPE = "=1+$a_b$ <script>document.title='ran'</script> | 50% & \\end{x} é 字"


@pytest.fixture
def runs(train, tmp_path):
    real = train("config.env_config.env_name=maze").spec.run
    record, row = real.record(), read_metrics(real.path)[-1]

    def make(name, game, returns, lr=5e-4):
        run = RunFolder.create(tmp_path / "all", game)
        record["experiment"]["config"] |= {"lr": lr, "env_config": {"env_name": game}}
        run.write_record(record | {"name": name, "seed": len(returns)})
        with (run.path / "metrics.jsonl").open("w") as file:
            for i, value in enumerate(returns, 1):
                progress = {"timesteps_total": 250_000 * i, "time_total_s": 60 * i}
                train_mean = {"episode_reward_mean": value}
                test_mean = {"evaluation": {"episode_reward_mean": value and value - 1}}
                print(json.dumps(row | progress | train_mean | test_mean), file=file)
            file.write('{"version": 1, "timesteps_to')

    make("plain", "maze", [None, 6, 7, 9])
    make("plain", "maze", [5, 8])  # A run that is still training.
    make("plain", "coinrun", [5, 6, 7])
    make(NAME_TO_ESCAPE, "maze", [5, 6])
    make(NAME_TO_ESCAPE, "coinrun", [5, 7])
    make("late", "maze", [None])
    shutil.copytree(real.path, tmp_path / "real")
    return make


def test_runs_of_unequal_lengths_are_averaged_over_the_steps_that_each_reached(runs, tmp_path):
    found = RunLoader([tmp_path / "all", tmp_path / "all"])
    plain = Method("plain", found.methods["plain"])
    assert len(plain.runs) == 3 and "has not finished an episode yet" in found.notes[0]
    band = plain.curve("maze")
    assert np.interp([250e3, 1e6], band.x, band.mean).tolist() == [5, 9]
    band = plain.aggregate(["coinrun", "maze"], STEPS)
    assert band.x[[0, -1]].tolist() == [500e3, 750e3]
    assert band.mean[[0, -1]] == pytest.approx([(0.2 + 0.4) / 2, (0.4 + 0.4) / 2])
    assert plain.gap(["coinrun", "maze"]) == pytest.approx((0.55, 0.35))


def test_runs_with_the_same_name_and_different_settings_are_separate_methods(runs, tmp_path):
    runs("plain", "maze", [5, 8])  # A duplicate of an existing game and seed.
    assert len(RunLoader([tmp_path / "all"]).methods["plain"]) == 3
    runs("plain", "maze", [1], lr=1)
    assert {"plain #1", "plain #2"} <= RunLoader([tmp_path / "all"]).methods.keys()


def test_nothing_is_overwritten_and_an_empty_path_is_refused(runs, cli, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "no run, sweep or evaluation here" in cli("report", tmp_path / "empty")[1]
    assert cli("report", tmp_path / "all", "--out", tmp_path) == (
        2,
        f"{tmp_path}: holds other files. Name a new folder with --out.\n",
    )


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("pdflatex")),
    reason="needs chromium and pdflatex",
)
def test_the_report_has_valid_tables_figures_and_a_self_contained_page(runs, cli, tmp_path):
    from playwright.sync_api import sync_playwright

    out = tmp_path / "report"
    (maze,) = sorted(tmp_path.glob("all/maze-*"))[:1]
    shutil.copytree(tmp_path / "real/checkpoints", maze / "checkpoints")
    status, printed = cli(
        "report", tmp_path / "all", "--out", out, "--videos", "--title", NAME_TO_ESCAPE
    )
    assert status == 0 and "coinrun has no video" in printed, printed

    assert "| maze | 7.50 ± 0.71 | 5.00 |" in (out / "returns.md").read_text()
    table = list(csv.DictReader((out / "returns.csv").open()))
    assert (table[1]["score_mean"], table[2]["method"]) == ("0.5", f"'{NAME_TO_ESCAPE}")
    assert [path.read_bytes()[:4] for path in out.glob("*.pdf")] == [b"%PDF"] * 5

    paper = r"\documentclass{article}\usepackage{array,booktabs}"
    paper += r"\begin{document}\input{returns}\end{document}"
    (out / "paper.tex").write_text(paper)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"],
        cwd=out,
        capture_output=True,
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stdout[-1500:]

    alone = shutil.copy(out / "index.html", tmp_path / "alone.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(viewport={"width": 400, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(alone.as_uri())
        assert page.title() == NAME_TO_ESCAPE == page.locator("thead th").last.inner_text()
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 5
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert page.locator("video").evaluate("v => v.play().then(() => v.videoWidth)") == 512
        assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
