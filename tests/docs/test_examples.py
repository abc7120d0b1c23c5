"""The manual's snippets and commands run. Those that take hours, or need AWS, are only parsed."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from procgen_kit.cli.main import COMMANDS, command_line
from procgen_kit.runs.metrics import read_metrics

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    """Return each line of the page's shell blocks, split into words."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line]


def save_files(page, submission):
    for text in blocks(page, r"\w+"):
        if named := re.match(r"# (\S+/\S+)\n", text):
            submission.write(named[1], text)


def test_every_command_parses_and_names_files_that_exist():
    written = [words for page in PAGES for words in commands(page)]
    for module in COMMANDS.values():
        _, examples = module.__doc__.replace("\\\n", "").split("examples:\n")
        written += [shlex.split(line, comments=True) for line in examples.splitlines()]
    manual = "".join(page.read_text() for page in PAGES)
    parsed = set()
    for words in written:
        for name in re.findall(
            r"\b(?:experiments|benchmarks|examples|pretrained)/[\w./-]+", " ".join(words)
        ):
            assert (ROOT / name).exists() or f"# {name}\n" in manual or "mine" in name, words
        program, *rest = [word for word in words if not re.match(r"[A-Z_]+=", word)] or [""]
        if program in ("./run.sh", "procgen-kit") and rest[0] not in ("--setup", "--test"):
            command, *rest = rest[: rest.index(">>")] if ">>" in rest else rest
            parsed.add(command_line().parse_args([command.lstrip("-"), *rest]).command)
    assert parsed == set(COMMANDS)


@pytest.mark.parametrize(
    "page, flags, expected",
    [
        ("models", ["--debug"], "BatchedPPO with small_cnn"),
        pytest.param("wrappers", [], "slower path", marks=pytest.mark.slow),
        pytest.param(
            "wrappers", ["--debug", "--set=env=grey"], "slower path", marks=pytest.mark.slow
        ),
        pytest.param(
            "wrappers", ["--debug", "--set=env=costly_end"], "slower path", marks=pytest.mark.slow
        ),
        pytest.param("policies", ["--debug"], "Reinforce with", marks=pytest.mark.slow),
        pytest.param("levels", ["--debug"], "the batched path", marks=pytest.mark.slow),
    ],
)
def test_a_page_of_plugins_trains_and_rolls_out(submission, page, flags, expected):
    save_files(f"docs/{page}.md", submission)
    ((_, *words),) = commands(f"docs/{page}.md")
    status, printed = submission.run_warm(*words, *flags)
    assert status == 0 and expected in printed and "5 episodes: return" in printed, printed
    (metrics,) = submission.path.glob("outputs/*/*/metrics.jsonl")
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert [("mean_value" in row["custom_metrics"]) for row in rows] == [page == "policies"] * 4


@pytest.mark.slow
def test_the_parts_page_s_examples_train_resume_and_roll_out(submission):
    save_files("docs/parts.md", submission)
    printed = ""
    for _, *words in commands("docs/parts.md"):
        status, output = submission.run_warm(*words)
        assert status == 0 and "Note" not in output, output
        printed += output
    assert printed.count("5 episodes: return") == 3 and "Continuing from step 1,024" in printed
    loss, dqn = (
        read_metrics(*submission.path.glob(f"outputs/{name}/*"))[-1]["learner"]
        for name in ("my-loss", "my-dqn")
    )
    assert loss["next_value_loss"] > 0 and dqn["replay_steps"] == 2048


@pytest.mark.parametrize("page", ["experiments", "sweeps", "studies", "rollout", "toolbox"])
def test_a_page_s_yaml_is_accepted(cli, tmp_path, page):
    (text,) = blocks(f"docs/{page}.md", "yaml")
    if page == "toolbox":  # Its snippet has only the `config` section.
        text = "mine:\n" + re.sub("(?m)^", "  ", text)
    (tmp_path / "page.yaml").write_text(text)
    omitted = ["--set=run=BatchedPPO", "--set=config.env_config.env_name=maze"]
    command = ["sweep", "--dry-run"] if page == "sweeps" else ["validate", *omitted]
    if page == "studies":
        command = ["study", "--dry-run", "--speed=1000"]
    status, printed = cli(*command, tmp_path / "page.yaml")
    assert status == 0, printed


def test_the_snippet_reads_a_checkpoint_s_weights(train, tmp_path):
    model = train().policy.model
    names = {"path": sorted(tmp_path.glob("runs/*/*/checkpoints/*"))[-1]}
    exec(*blocks("docs/formats.md", "python"), names)
    assert names["weights"].keys() == model.state_dict().keys()
    assert all(names["weights"][name].equal(value) for name, value in model.state_dict().items())


def test_the_gymnasium_snippet_runs():
    exec(*blocks("docs/gymnasium.md", "python"), names := {})
    assert names["info"] == {"level_seed": 17} and names["image"].shape == (512, 512, 3)
    assert names["observations"].shape == (64, 64, 64, 3)


SHRUNK = {  # Flags that shorten each command. If a flag is repeated, its last value is used.
    "--rollout": ["--episodes=2"],
    "--evaluate": ["--games=bigfish", "--steps=128"],
    "try --against": ["--games=bigfish", "--steps=128", "--episodes=2", "--seeds=1"],
    "sweep": ["--games=bigfish", "--seeds=1"],
    "--train --resume": ["--set=stop.timesteps_total=320", "--debug"],
    "--train --set": ["--debug"],
    "--train --rollout": ["--debug"],
}


@pytest.mark.slow
def test_the_readme_s_commands_run_in_order(submission, cli, tmp_path):
    submission.reuse_environment()
    submission.write(".gitignore", (ROOT / ".gitignore").read_text())
    shutil.copytree(ROOT / "pretrained", submission.path / "pretrained")
    cli("grader", "init", tmp_path / "grader")
    remote = cli("grader", "add-team", tmp_path / "grader", "Ants")[1].splitlines()[0]
    git = "init; config user.name Ann; config user.email ann@example.com; add -A; commit -m Start"
    for words in [*map(str.split, git.split(";")), ["remote", "add", "grader", remote]]:
        subprocess.run(["git", *words], cwd=submission.path, check=True, capture_output=True)

    printed = ""
    for words in commands("README.md"):
        if words[1:] in (["--train"], ["--evaluate"], ["--test"]):
            continue  # The README also gives --train and --evaluate with flags. Those are run.
        if words[1:3] == ["try", "--set"]:
            continue  # tests/ideas runs this form.
        if words[1:3] == ["try", "--against"]:
            model = (submission.path / "models/impala_cnn_torch.py").read_text()
            submission.write("models/impala_cnn_torch.py", f"{model}EDITED = True\n")
        if words[1] == "submit":
            subprocess.run(["git", "commit", "-qam", "An idea"], cwd=submission.path, check=True)
        start = words.index("./run.sh")
        variables, words = dict(each.split("=") for each in words[:start]), words[start + 1 :]
        flags = SHRUNK.get(" ".join(words[:2])) or SHRUNK.get(words[0], [])
        status, output = submission.run(*words, *flags, **variables)
        assert status == 0, output
        printed += output
    signs = (
        "2 episodes: return",
        "Continuing from",
        "Verdict: undecided",
        "against experiments/tiny.yaml",
        "Scaled-down",
        "index.html",
        "queued for Ants",
    )
    assert [sign for sign in signs if sign not in printed] == [], printed
