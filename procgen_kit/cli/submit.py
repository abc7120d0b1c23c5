"""Check the current commit, tag it submission-NAME, and push the tag to a grader.

examples:
  procgen-kit submit wider-net --dry-run
  procgen-kit submit wider-net -m "32, 64 and 64 channels"
  procgen-kit submit final --smoke --remote class
"""

import argparse
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from evaluator.documents.errors import Failure, InputError
from evaluator.grader.commit import Commit
from evaluator.grader.repository import TAG_PREFIX, GitError, Repository
from evaluator.rules.manifest import MANIFEST, Manifest, read_manifest
from evaluator.rules.rules import Rules
from procgen_kit.cli import arguments, evaluate
from procgen_kit.cli.arguments import display_path
from procgen_kit.cli.rules import chosen_rules
from procgen_kit.experiment.experiment import check_experiment
from procgen_kit.experiment.file import read_experiment
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.submission import checks, needs
from procgen_kit.submission.remote import Remote, repository_at


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("-m", "--message", help="the tag's (default: the experiment's file)")
    parser.add_argument("--dry-run", action="store_true", help="only check")
    parser.add_argument(
        "--smoke",
        nargs="?",
        const="all",
        metavar="GAMES",
        help="first judge a clean export of the commit by the smoke preset (default: all games)",
    )
    arguments.add_remote(parser)


def run(options: argparse.Namespace) -> int:
    root = arguments.submission_folder(options)
    repository = repository_at(root)
    tag = _tag_name(repository, options.name)
    if not (sha := repository.find("HEAD")):
        raise InputError(f"{root}: has no commit yet. Commit your files first.")
    manifest, remote = read_manifest(display_path(root)), Remote(repository, options.remote)
    rules = _rules(remote, manifest)
    commit, changed = Commit(repository, sha), checks.changed_files(repository)

    entry_points = filter(Path.exists, (root / "run.sh", root / MANIFEST))
    _refuse([*remote.objections(tag, sha), *checks.not_committed(commit, entry_points, changed)])
    if (root / "procgen_kit").is_dir():
        what, notes = _checked_experiment(commit, manifest, changed, rules)
    else:
        commit.check(rules.max_file_mb)
        code = [root / name for name in commit.entries if name.endswith(".py")]
        _refuse(checks.not_committed(commit, code, changed))
        what, notes = "run.sh", list(needs.branches_on_games(root, code))
    for note in [*notes, *_notes(remote, manifest, changed)]:
        print(f"Note: {note}", file=sys.stderr)

    team = f", for {remote.status['team']}" if remote.status else ""
    verb = "Would submit" if options.dry_run else "Submitting"
    print(f"{verb} {what}\n  at commit {sha[:10]}, as {tag}, to {remote.name}{team}", flush=True)
    if options.smoke:
        _smoke(commit, options.smoke)
    if not options.dry_run:
        remote.submit(tag, sha, options.message or what)
        print("Submitted." + " Follow it with: ./run.sh status" * bool(remote.status))
    return 0


def _tag_name(repository: Repository, name: str) -> str:
    tag = TAG_PREFIX + name.removeprefix(TAG_PREFIX)
    try:
        repository.run("check-ref-format", f"refs/tags/{tag}")
    except GitError:
        raise InputError(
            f"{name!r} cannot be part of a tag's name. Leave out spaces, '..' and ~^:?*[\\."
        ) from None
    return tag


def _rules(remote: Remote, manifest: Manifest) -> Rules:
    if not remote.status:
        return chosen_rules(argparse.Namespace(preset="full"), manifest)
    # A newer grader may have more rules than this release knows.
    return Rules.model_validate(remote.status["rules"], extra="ignore")


def _checked_experiment(
    commit: Commit, manifest: Manifest, changed: set[str], rules: Rules
) -> tuple[str, list[str]]:
    """What is submitted, and notes. The files are loaded only once known to be the commit's."""
    root = commit.repository.path
    file = arguments.manifests_experiment(root)
    _, name, document = read_experiment(file)
    needed = needs.needed_files(root, root / manifest.experiment, document)
    _refuse(checks.not_committed(commit, needed, changed))
    commit.check(rules.max_file_mb)
    experiment = check_experiment(name, document, PluginRegistry(root))
    _refuse(checks.beyond_the_instance(experiment.config, document.section("config"), rules))
    notes = [*experiment.notes, *evaluate.overruled_by(rules, root, Path(manifest.experiment))]
    notes += needs.branches_on_games(root, needs.plugin_code(root, document))
    model = experiment.config.model.custom_model
    return f"{manifest.experiment} ({experiment.run} with {model})", notes


def _notes(remote: Remote, manifest: Manifest, changed: set[str]) -> Iterable[str]:
    if changed:
        more = f" and {len(changed) - 5} more" * (len(changed) > 5)
        yield f"not committed, and so left out: {', '.join(sorted(changed)[:5])}{more}."
    if manifest.debug:
        yield f"{MANIFEST} has debug: true, so this gets a short trial and no rank."
    if not remote.status:
        yield f"{remote.name} is not a procgen-kit grader, so the tag may never be judged."


def _smoke(commit: Commit, games: str) -> None:
    parser = argparse.ArgumentParser()
    evaluate.add_arguments(parser)
    with tempfile.TemporaryDirectory(prefix="export-") as export:
        commit.export(Path(export))
        flags = parser.parse_args([export, "--preset=smoke", f"--games={games}"])
        if evaluate.run(flags, evaluations=commit.repository.path / "evaluations"):
            raise Failure("The smoke evaluation failed, so nothing was tagged or pushed.")


def _refuse(problems: Iterable[str]) -> None:
    if lines := list(problems):
        raise InputError("\n".join(lines[:20]))
