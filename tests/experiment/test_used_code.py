"""An edit changes a run's identity exactly when it could change the run."""

import shutil

import pytest

from evaluator.rules.rules import load_rules
from procgen_kit.evaluation.candidate import Candidate

MODEL = """\
'''My model.'''
from ray.rllib.models import ModelCatalog
from mylib import scale

class Mine:
    size = 3

ModelCatalog.register_custom_model("mine", Mine)
"""
EXPERIMENT = "a:\n  run: BatchedPPO\n  config:\n    model: {custom_model: mine}\n    gamma: 0.9\n"
FILES = {
    "aicrowd.json": '{"experiment": "experiments/a.yaml"}',
    "experiments/a.yaml": EXPERIMENT,
    "models/mine.py": MODEL,
    "models/other.py": "register_custom_model('other', 1)\n",
    "algorithms/ppo.py": "register_trainable('BatchedPPO', 1)\n",
    "envs/env.py": "register_env('procgen_env_wrapper', 1)\n",
    "mylib/__init__.py": "from .numbers import scale\n",
    "mylib/numbers.py": "scale = 255\n",
    "procgen_kit/learning/losses.py": "x = 1\n",
    "procgen_kit/reports/tables.py": "x = 1\n",
    "tables/maze.npy": "1",
    "plot.py": "x = 1\n",
    "requirements.txt": "six\n",
}


@pytest.fixture
def identity(tmp_path, root):
    """`identity(files)` writes those files into a small submission, and identifies its runs."""
    for name in ("run.sh", "train.py", "rollout.py"):
        shutil.copy(root / name, tmp_path)

    def identify(files=(), file=None, **rules):
        for name, text in dict(files).items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(path.read_text() + text[1:] if text.startswith("+") else text)
        flags = {key: (value, "") for key, value in rules.items()}
        return Candidate.read(tmp_path, load_rules("full", flags), file).plan.method

    identify(FILES)
    return identify


@pytest.mark.parametrize(
    "edit",
    [
        {
            "models/mine.py": "# A comment.\n"
            + MODEL.replace("My model", "Mine").replace("= 3", "=  3")
        },
        {"procgen_kit/learning/losses.py": "+# A comment.\n"},
        {"run.sh": "+# A comment.\n", "requirements.txt": "+# A comment.\n"},
        {"experiments/a.yaml": "# Why.\n" + "renamed_" + EXPERIMENT + "    seed: 4\n"},
        {"README.md": "text", "docs/plot.png": "1", "models/NOTES.md": "text", "notes.txt": "text"},
        {"models/other.py": "+x = 2\n", "models/new.py": "register_custom_model('new', 1)\n"},
        {"experiments/b.yaml": EXPERIMENT, "result.json": "{}", "tests/test_mine.py": "x = 1"},
        {"plot.py": "x = 2", "tables/maze.npy": "2", "procgen_kit/reports/tables.py": "x = 2"},
        {"aicrowd.json": '{"experiment": "experiments/a.yaml", "authors": ["me"]}'},
    ],
)
def test_comments_docs_and_unused_files_do_not_count(identity, edit):
    assert identity() == identity(edit)


@pytest.mark.parametrize(
    "edit",
    [
        {"models/mine.py": MODEL.replace("= 3", "= 4")},
        {"mylib/numbers.py": "scale = 25\n"},
        {"envs/env.py": "+x = 1\n"},
        {"models/__init__.py": "x = 1\n"},
        {"models/weights.npy": "1"},
        {"procgen_kit/learning/losses.py": "x = 2\n"},
        {"experiments/a.yaml": EXPERIMENT.replace("0.9", "0.99")},
        {"requirements.txt": "six==1.16\n"},
        {"run.sh": "+export OMP_NUM_THREADS=1\n"},
        {"sitecustomize.py": "x = 1\n"},
    ],
)
def test_whatever_the_experiment_uses_counts(identity, edit):
    assert identity() != identity(edit)


@pytest.mark.parametrize(
    ("use", "edited"),
    [
        ({"models/mine.py": "+load(f'tables/{game}.npy')\n"}, "tables/maze.npy"),
        ({"models/mine.py": "+load(folder / (game + '.npy'))\n"}, "tables/maze.npy"),
        ({"models/mine.py": "+open('README.md')\n", "README.md": "1"}, "README.md"),
        ({"models/mine.py": "+folder.glob(pattern)\n"}, "tables/maze.npy"),
        ({"models/mine.py": "+import importlib\n"}, "plot.py"),
        ({"models/mine.py": "+sys.path.append(folder)\n"}, "plot.py"),
        ({"models/mine.py": "+make('plot:Env')\n"}, "plot.py"),
        ({"models/mine.py": "+def f():\n    from . import other\n"}, "models/other.py"),
        (
            {"models/mine.py": "+import procgen_kit.reports.tables\n"},
            "procgen_kit/reports/tables.py",
        ),
        ({"models/mine.py": MODEL.replace('"mine"', '"mi" + "ne"')}, "models/other.py"),
        ({"experiments/a.yaml": "+    wrappers: [computed]\n"}, "models/other.py"),
        ({"experiments/a.yaml": "+    table: tables/maze.npy\n"}, "tables/maze.npy"),
        ({"models/mine.py": "+DEFAULT = 'other'\n"}, "models/other.py"),
        (
            {"models/mine.py": "+load('my data/a b.bin')\n", "my data/a b.bin": "1"},
            "my data/a b.bin",
        ),
        ({"run.sh": "+python plot.py\n"}, "tables/maze.npy"),
        ({"run.sh": "+python -m plot\n"}, "plot.py"),
        ({"requirements.txt": "+./tables\n"}, "tables/maze.npy"),
    ],
)
def test_a_file_counts_once_the_code_could_reach_it(identity, use, edited):
    assert identity(use) != identity({edited: "+y = 2\n"})


@pytest.mark.parametrize(
    "use",
    [
        {"experiments/a.yaml": "+    table: @/table.npy\n"},
        {"experiments/a.yaml": "+    tables: @\n"},
        {"models/mine.py": "+load('@/table.npy')\n"},
    ],
)
def test_named_data_counts_though_no_snapshot_holds_it(identity, tmp_path, use):
    (folder := tmp_path / "outputs").mkdir()
    (folder / "table.npy").write_text("1")
    before = identity({name: text.replace("@", str(folder)) for name, text in use.items()})
    (folder / "table.npy").write_text("22")
    assert identity() != before


def test_the_rules_count_but_not_the_other_games_and_seeds_or_an_unused_clock(identity):
    assert identity() == identity(games="maze", seeds=3, first_seed=7)
    changes = [{"steps": 9}, {"episodes": 9}, {"track": "generalization"}, {"train_time": 9}]
    assert len({identity(), *(identity(**each) for each in changes)}) == 5
    untimed = identity(time_limits=False)
    limited = {"experiments/a.yaml": "+  stop: {time_total_s: 60}\n"}
    assert untimed == identity(time_limits=False, train_time=9) != identity()
    assert untimed == identity(limited, time_limits=False)


def test_an_experiment_is_the_same_whether_it_is_written_out_or_extends_another(identity, tmp_path):
    files = {"experiments/b.yaml": "b:\n  extends: a.yaml\n  config: {gamma: 0.5}\n"}
    extending = identity(files, tmp_path / "experiments/b.yaml")
    assert extending == identity({"experiments/a.yaml": EXPERIMENT.replace("0.9", "0.5")})


def test_the_default_recipe_uses_only_its_own_plugins(root):
    used = Candidate.read(root, load_rules("full"), None).file_digests
    assert {"models/impala_cnn_torch.py", "procgen_kit/streams.py"} <= {*used}
    assert {"algorithms/optimizers/soap.py", "algorithms/auxiliary/inverse_dynamics.py"} <= {*used}
    assert "models/nature_cnn.py" not in used
    assert not [name for name in used if name.startswith(("docs", "tests", "bench", "experiments"))]
