"""The `report` command, from its arguments to its files."""

import csv
import shutil
import subprocess

import pytest
from matplotlib.figure import Figure

NAME_TO_ESCAPE = "=1+$a_b$ <script>document.title='ran'</script> | 50% & \\end{x} é 字"
FIGURES = ("aggregate", "curves", "diagnostics", "generalization", "intervals", "profiles")


def test_nothing_is_overwritten_and_bad_arguments_make_no_folder(results, cli, tmp_path):
    results.run("a", "maze", [5, 6])
    (tmp_path / "empty").mkdir()
    assert "no run, sweep, evaluation or rollout here" in cli("report", tmp_path / "empty")[1]
    assert cli("report", results.path, "--out", tmp_path) == (
        2,
        f"{tmp_path}: holds other files. Name a new folder with --out.\n",
    )
    assert cli("report", results.path, "--out", tmp_path / "r", "--name=a=b", "--order", "a") == (
        2,
        "--order: no method is named 'a'. The methods are:\n  b\n",
    )
    assert not (tmp_path / "r").exists()


@pytest.fixture
def saved_figures(monkeypatch):
    """The title and the legend's texts of each figure saved, by its file's stem."""
    saved, save = {}, Figure.savefig

    def record(figure, path, **options):
        (legend,) = figure.legends
        saved[path.stem] = figure.get_suptitle(), {text.get_text() for text in legend.texts}
        save(figure, path, **options)

    monkeypatch.setattr(Figure, "savefig", record)
    return saved


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("pdflatex")),
    reason="needs chromium and pdflatex",
)
def test_the_report_has_valid_tables_figures_and_a_self_contained_page(
    results, train, cli, saved_figures, tmp_path
):
    maze = results.run("plain", "maze", [6, 9], [5, 8], levels=200)
    results.run("plain", "maze", [5, 8], [4, 7], levels=200)
    results.run("plain", "coinrun", [5, 7], [4, 6], levels=200)
    results.run("other", "maze", [5, 6])
    results.run("plain", "maze", [4, 5, 6], mode="hard")
    real = train("config.env_config.env_name=maze").spec.run
    shutil.copytree(real.path / "checkpoints", maze.path / "checkpoints")
    out = tmp_path / "report"
    names = ["--title", NAME_TO_ESCAPE, "--name", f"other={NAME_TO_ESCAPE}"]
    status, printed = cli("report", results.path, "--out", out, "--videos", *names)
    assert status == 0 and "coinrun has no video" in printed, printed
    assert "5 runs of 3 methods" in printed

    assert "| maze | 7.50 ± 0.71 | 6.00 |" in (out / "returns-easy.md").read_text()
    table = list(csv.DictReader((out / "returns-easy.csv").open()))
    assert (table[1]["score_mean"], table[2]["method"]) == ("0.5", f"'{NAME_TO_ESCAPE}")
    assert [path.read_bytes()[:4] for path in out.glob("*.pdf")] == [b"%PDF"] * 11
    for name in FIGURES:
        title = " ".join(saved_figures[f"{name}-easy"][0].split())
        assert title.endswith("easy mode, training levels differ (200 levels, all levels)")
    assert saved_figures["curves-easy"][1] >= {
        *("plain (200 levels)", "train", "test", "± s.d. over seeds"),
        *("published PPO, train (200 levels)", "published PPO, test (200 levels)"),
        "published PPO, train (all levels)",
    }
    assert saved_figures["curves-hard"] == (
        "Learning curves at temperature 1: hard mode, trained on all levels",
        {"plain", "train", "published PPO, train", "published PPG, train"},
    )
    check_latex(out, "returns-easy", "generalization-easy", "generalization-hard")
    check_page(shutil.copy(out / "index.html", tmp_path / "alone.html"))


def check_latex(folder, *names):
    paper = r"\documentclass{article}\usepackage{array,booktabs}\begin{document}"
    paper += "".join(rf"\input{{{name}}}" for name in names) + r"\end{document}"
    (folder / "paper.tex").write_text(paper)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"],
        cwd=folder,
        capture_output=True,
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stdout[-1500:]


def check_page(path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(viewport={"width": 400, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert page.title() == NAME_TO_ESCAPE
        heading = page.locator("thead").first.locator("th").last.inner_text()
        assert heading == f"{NAME_TO_ESCAPE} (all levels, training returns)"
        assert page.locator("h2").count() == 2 and page.locator("table").count() == 4
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 11
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert page.locator("video").evaluate("v => v.play().then(() => v.videoWidth)") == 512
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
