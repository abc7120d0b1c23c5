"""The numbers in a report's tables, and in those of `score` and `compare`."""

import csv

import pytest

from procgen_kit.reports.paper import tables
from procgen_kit.reports.paper.table_formats import as_long_latex


def read_csv(text):
    return list(csv.DictReader(text.splitlines()))


def lines_of(printed):
    return [" ".join(line.split()) for line in printed.splitlines()]


def test_train_test_and_gap_stand_beside_published_ppo_at_the_same_steps(results):
    results.run("a", "bigfish", [0, 14], [0, 4], levels=200)
    results.run("a", "bigfish", [0, 16], [0, 8], levels=200)
    results.run("a", "coinrun", [0, 10], [0, 9], levels=200)
    (section,) = results.sections()
    table = tables.generalization_table(section)
    assert table.header[2:] == ["train", "test", "gap", "publ. PPO train", "publ. PPO test"]
    assert table.rows == [
        ["bigfish", "a", "15.00 ± 1.41", "6.00 ± 2.83", "9.00 ± 1.41", "2.90", "2.13"],
        ["coinrun", "a", "10.00", "9.00", "1.00", "8.23", "7.67"],
        ["mean score", "a", "0.679", "0.464", "0.215", "0.347", "0.281"],
    ]
    assert "1,998,848 steps, from training and tests at temperature 1" in table.footnotes[2]
    bigfish, _, mean = read_csv(tables.generalization_csv(section))
    assert (bigfish["gap_mean"], bigfish["published_ppo_test"]) == ("9.0", "2.13")
    assert float(mean["gap_score"]) == pytest.approx((9 / 39 + 1 / 5) / 2)
    assert (mean["game"], mean["temperature"], mean["training_levels"]) == ("mean", "1.0", "200")


@pytest.mark.parametrize(
    ("mode", "levels", "batches", "published"),
    [
        ("easy", 0, 2, {"publ. PPO train": "3.13"}),
        ("easy", 500, 2, {}),
        ("easy", 200, 26, {}),
        ("hard", 0, 8, {"publ. PPO train": "1.07", "publ. PPG train": "6.21"}),
        ("hard", 0, 1, {}),
        ("hard", 200, 8, {}),
    ],
)
def test_published_returns_need_the_same_mode_and_levels_and_steps_in_range(
    results, mode, levels, batches, published
):
    results.run("a", "bigfish", [1] * batches, mode=mode, levels=levels)
    table = tables.generalization_table(*results.sections())
    assert dict(zip(table.header[5:], table.rows[0][5:], strict=True)) == published


def test_the_csv_files_keep_their_columns_and_run_no_formula(results):
    results.run("=a", "maze", [6, 9], [None, 7])
    (section,) = results.sections()
    assert tables.returns_csv(section).splitlines() == [
        "method,game,seeds,return_mean,return_std,score_mean,score_std,"
        "steps,source,mode,training_levels,finished",
        "'=a,maze,1,7.0,,0.4,,1998848,tests,easy,0,True",
    ]
    assert tables.curves_csv(section).splitlines() == [
        "method,game,seed,split,steps,seconds,return,score,source,mode,training_levels,finished",
        "'=a,maze,0,train,999424,60.0,6.0,0.2,training,easy,0,True",
        "'=a,maze,0,train,1998848,120.0,9.0,0.8,training,easy,0,True",
        "'=a,maze,0,test,1998848,120.0,7.0,0.4,tests,easy,0,True",
    ]


def test_latex_spells_greek_letters(results):
    results.run("β=1, Λ", "maze", [6, 9])
    latex = as_long_latex(tables.generalization_table(*results.sections()))
    assert r"$\beta$=1, $\Lambda$" in latex


def test_score_has_a_mean_for_each_mode_and_for_the_training_levels(results, cli):
    easy = results.run("a", "maze", [None], levels=200)
    results.rollout(easy, [6])
    results.rollout(results.run("a", "coinrun", [None], levels=200), [9], {"num_levels": 200})
    results.rollout(results.run("a", "heist", [None], levels=200, mode="hard"), [6])
    one_level = {"num_levels": 1, "start_level": 17}
    results.rollout(results.run("a", "leaper", [None], levels=200), [10], one_level)
    lines = lines_of(cli("score", results.path)[1])
    assert [line for line in lines if line.startswith(("a,", "mean"))] == [
        "a, trained on levels 0 to 199",
        "mean (1 of 16) 0.200",
        "a, trained on levels 0 to 199 in hard mode",
        "mean (1 of 16) 0.500",
        "a, trained on levels 0 to 199 for about 2,000,000 steps, played on level 17",
        "mean (1 of 16) 1.000",
        "a, trained on levels 0 to 199 for about 2,000,000 steps, played on the training levels",
        "mean (1 of 16) 0.800",
    ]


def test_score_keeps_a_rollout_on_another_game_apart(results, cli):
    results.rollout(results.run("a", "maze", [None]), [6])
    results.rollout(results.run("a", "coinrun", [None]), [10], {"env_name": "maze"})
    lines = lines_of(cli("score", results.path)[1])
    assert [line for line in lines if line.startswith(("a,", "mean"))] == [
        "a, trained on all levels",
        "mean (1 of 16) 0.200",
        "a, trained on all levels of coinrun for about 2,000,000 steps",
        "mean (1 of 16) 1.000",
    ]


def test_score_by_level_lists_the_worst_level_first(results, cli):
    episodes = {"level_seeds": [3, 7, 7], "lengths": [5, 500, 21]}
    results.rollout(results.run("a", "maze", [None]), [10, 0, 10], **episodes)
    results.rollout(results.run("a", "heist", [None]), [10])
    status, printed = cli("score", results.path, "--by-level")
    assert status == 0 and lines_of(printed)[-3:-1] == ["7 2 5.00 260.5", "3 1 10.00 5.0"]
    assert "heist has no rollout with levels stored" in printed


def test_compare_refuses_evaluations_in_different_modes(results, cli):
    easy, hard = results.evaluation("a", [6]), results.evaluation("b", [6], mode="hard")
    status, printed = cli("compare", easy.path, hard.path)
    assert status == 2 and "in hard mode, so their scores are not comparable" in printed
