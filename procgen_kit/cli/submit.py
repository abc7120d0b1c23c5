"""Check the current commit, tag it submission-NAME, and push the tag to a grader.

examples:
  procgen-kit submit wider-net --dry-run
  procgen-kit submit wider-net -m "32, 64 and 64 channels"
  procgen-kit submit final --smoke --remote class
"""

import argparse
import shlex
import tempfile
from collections.abc import Iterable
from pathlib import Path

from evaluator.documents.errors import Failure, InputError
from evaluator.documents.text import display_path
from evaluator.games.settings import GameSettings
from evaluator.grader.repository import Commit, GitError, Repository, submission_tag
from evaluator.rules.manifest import MANIFEST, Manifest, read_manifest
from evaluator.rules.rules import Rules
from procgen_kit.cli import arguments, evaluate
from procgen_kit.cli.rules import chosen_rules
from procgen_kit.experiment.experiment import check_experiment
from procgen_kit.experiment.file import manifests_experiment, read_experiment
from procgen_kit.experiment.judged import overridden_settings
from procgen_kit.experiment.used_code import plugin_code
from procgen_kit.notes import note
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.streams import print_to_stderr
from procgen_kit.submission import checks
from procgen_kit.submission.remote import Remote, repository_at


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="the tag will be submission-NAME")
    add("-m", "--message", help="the tag's message (default: the experiment's file name)")
    add("--dry-run", action="store_true", help="run the checks, but do not tag or push")
    smoke_help = "first smoke-test a clean export of the commit on GAMES (default: all games)"
    add("--smoke", nargs="?", const="all", metavar="GAMES", help=smoke_help)
    arguments.add_remote(parser)


def run(options: argparse.Namespace) -> int:
    root = arguments.repository_folder(options)
    repository = repository_at(root)
    tag = _tag_name(repository, options.name)
    if not (sha := repository.find("HEAD")):
        raise InputError(f"{root}: has no commit yet. Commit your files first.")
    manifest = read_manifest(display_path(root))
    remote = Remote(repository, options.remote)
    rules = _grader_rules(remote, manifest)
    commit = Commit(repository, sha)
    changed = checks.changed_files(repository)

    entry_points = filter(Path.exists, (root / "run.sh", root / MANIFEST))
    uncommitted = checks.uncommitted_problems(commit, entry_points, changed)
    _raise_if_any([*remote.problems(tag, sha), *uncommitted])
    commit.check_ported()
    if (root / "procgen_kit").is_dir():
        description, notes = _check_kit_submission(commit, manifest, changed, rules)
    else:
        commit.check(rules.max_file_mb)
        code = [root / name for name in commit.entries if name.endswith(".py")]
        _raise_if_any(checks.uncommitted_problems(commit, code, changed))
        description, notes = "run.sh", list(checks.game_specific_code(root, code))
    for text in [*notes, *commit.notes(), *_notes(remote, manifest, changed)]:
        note(text, say=print_to_stderr)

    team = f", for {remote.status['team']}" if remote.status else ""
    verb = "Would submit" if options.dry_run else "Submitting"
    print(f"{verb} {description}")
    print(f"  at commit {sha[:10]}, as {tag}, to {remote.name}{team}", flush=True)
    if options.smoke:
        for tracks in manifest.tracks_by_experiment().values():
            _run_smoke_test(commit, options.smoke, tracks[0])
    if not options.dry_run:
        remote.submit(tag, sha, options.message or description)
        folder = f" --folder {shlex.quote(str(options.folder))}" if options.folder else ""
        submitted = f"Submitted. Check progress with: ./run.sh status{folder}"
        print(submitted if remote.status else "Pushed. It counts once a grader has accepted it.")
    return 0


def _tag_name(repository: Repository, name: str) -> str:
    tag = submission_tag(name)
    try:
        repository.run("check-ref-format", f"refs/tags/{tag}")
    except GitError:
        advice = "Leave out spaces, '..' and ~^:?*[\\."
        raise InputError(f"{name!r} is not valid in a tag name. {advice}") from None
    return tag


def _grader_rules(remote: Remote, manifest: Manifest) -> Rules:
    if not remote.status:
        return chosen_rules(argparse.Namespace(preset="full"), manifest)
    # A newer grader may have rules that this release does not know.
    return Rules.model_validate(remote.status["rules"], extra="ignore")


def _check_kit_submission(
    commit: Commit, manifest: Manifest, changed: set[str], rules: Rules
) -> tuple[str, list[str]]:
    """Check each track's experiment. Return a description and notes."""
    descriptions, notes = [], []
    experiments = manifest.tracks_by_experiment()
    for path, tracks in experiments.items():
        track = rules.track if rules.track in tracks else tracks[0]
        track_rules = rules.model_copy(update={"track": track})
        method, more_notes = _check_experiment(commit, changed, track_rules)
        purpose = f" for {track}" if len(experiments) > 1 else ""
        descriptions.append(f"{path} ({method}){purpose}")
        notes += more_notes
    return " and ".join(descriptions), list(dict.fromkeys(notes))


def _check_experiment(commit: Commit, changed: set[str], rules: Rules) -> tuple[str, list[str]]:
    """Check that the track's experiment is committed and valid. Return its method and notes."""
    root = commit.repository.path
    path, name, document = read_experiment(manifests_experiment(root, rules.track))
    needed = checks.needed_files(root, path.absolute(), document)
    _raise_if_any(checks.excluded_problems(root, needed))
    _raise_if_any(checks.uncommitted_problems(commit, needed, changed))
    commit.check(rules.max_file_mb)
    registry = PluginRegistry(root)
    experiment = check_experiment(name, document, registry)
    _raise_if_any(checks.resource_problems(experiment.config, document.section("config"), rules))
    from procgen_kit.training.trial import check_trains

    notes = [
        *experiment.notes,
        *check_trains(experiment, registry, document.origin),
        *overridden_settings(document, GameSettings.by_rules(rules, rules.games[0], training=True)),
    ]
    notes += checks.game_specific_code(root, plugin_code(root, document))
    return f"{experiment.run} with {experiment.config.model.custom_model}", notes


def _notes(remote: Remote, manifest: Manifest, changed: set[str]) -> Iterable[str]:
    if changed:
        more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
        yield f"uncommitted files are left out: {', '.join(sorted(changed)[:5])}{more}."
    if manifest.debug:
        yield f"{MANIFEST} has debug: true, so this submission gets a short run and no rank."
    if not remote.status:
        yield f"{remote.name} is not a procgen-kit grader, so one must fetch the tag from it."


def _run_smoke_test(commit: Commit, games: str, track: str) -> None:
    parser = argparse.ArgumentParser()
    evaluate.add_arguments(parser)
    with tempfile.TemporaryDirectory(prefix="export-") as export:
        commit.export(Path(export))
        flags = parser.parse_args(
            [export, "--preset=smoke", f"--games={games}", f"--track={track}"]
        )
        if evaluate.run(flags, evaluations=commit.repository.path / "evaluations"):
            raise Failure("The smoke evaluation failed, so nothing was tagged or pushed.")


def _raise_if_any(problems: Iterable[str]) -> None:
    if lines := list(problems):
        raise InputError("\n".join(lines[:20]))
