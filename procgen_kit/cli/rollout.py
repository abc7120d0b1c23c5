"""Play a checkpoint on levels drawn from its game's full distribution, and print its score.

examples:
  procgen-kit rollout --episodes 1000
  procgen-kit rollout pretrained/coinrun.npz --video-dir videos
  procgen-kit rollout outputs/smoke --greedy
  procgen-kit rollout --best --episodes 1000 --by-level
  procgen-kit rollout --level 17 --episodes 1 --video-dir videos --saliency
  procgen-kit rollout --episodes 100 --dataset datasets/expert
  procgen-kit rollout outputs/impala-deep --ensemble outputs/ppg outputs/nature
  procgen-kit rollout --set config.env_config.num_levels=200 --out training-levels.json
"""

import argparse
import os
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from pathlib import Path

from evaluator.documents.document import Document
from evaluator.documents.errors import Failure, InputError
from evaluator.documents.storage import claim_folder
from evaluator.documents.text import display_path, pluralise
from evaluator.games import library
from evaluator.games.library import under_judge
from evaluator.games.settings import MAX_LEVELS
from evaluator.rules.rules import MAX_EPISODES
from evaluator.scoring.statistics import EPISODE_ERROR, Estimate
from procgen_kit.cli import arguments, legacy
from procgen_kit.cli.display import ProgressDisplay, print_report
from procgen_kit.experiment.experiment import RolloutSettings
from procgen_kit.experiment.file import with_overrides
from procgen_kit.experiment.settings import EnvConfig
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.libraries import use_tensorflow
from procgen_kit.plugins.scan import locate_error
from procgen_kit.reports.scores import level_table
from procgen_kit.runs.checkpoints import Checkpoint, checkpoints_at
from procgen_kit.runs.folder import dated_names
from procgen_kit.runs.rollouts import Rollout

_DEFAULT_EPISODES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=Path,
        nargs="?",
        help="a checkpoint or a run's folder (default: $CHECKPOINT, or the experiment's latest)",
    )
    parser.add_argument(
        "--best",
        action="append_const",
        const="rollout.checkpoint=best",
        dest="overrides",
        default=[],
        help="play the run's checkpoint with the best training return, not its latest",
    )
    parser.add_argument(
        "--ensemble",
        type=Path,
        nargs="+",
        default=[],
        metavar="OTHER",
        help="more checkpoints or runs, which form an ensemble with the first",
    )
    add_play_arguments(parser)
    parser.add_argument(
        "--seed", type=arguments.whole, metavar="N", help="fixes the levels and actions played"
    )
    parser.add_argument("--debug", action="store_true", help="show an error's traceback")
    arguments.add_overrides(parser)
    arguments.add_experiment(parser)
    legacy.add_rollout_arguments(parser)


def add_play_arguments(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--episodes",
        type=_episode_count,
        metavar="N",
        help=f"episodes to play (default: $EPISODES, or {_DEFAULT_EPISODES}; the rules play 1,000)",
    )
    parser.add_argument(
        "--steps", type=arguments.whole, metavar="N", help="stop after N steps; 0 sets no limit"
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the JSON result (default: in the run's rollouts/)"
    )
    parser.add_argument(
        "--video-dir", type=Path, metavar="DIR", help="record up to 8 episodes as MP4"
    )
    parser.add_argument(
        "--saliency",
        action="store_true",
        default=None,
        help="in the videos, show the pixels on which the policy's choice depends",
    )
    parser.add_argument(
        "--dataset", type=Path, metavar="DIR", help="store every frame, action and reward"
    )
    parser.add_argument("--level", type=arguments.whole, metavar="N", help="play only this level")
    parser.add_argument(
        "--by-level", action="store_true", default=None, help="print each level's mean return"
    )
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument(
        "--temperature",
        type=arguments.non_negative,
        metavar="T",
        help="sample from softmax(logits / T) (default: rollout.temperature, which is 1)",
    )
    actions.add_argument(
        "--greedy",
        action="store_const",
        const=0.0,
        dest="temperature",
        help="always take the likeliest action: a temperature of 0",
    )


def _episode_count(text: str) -> int:
    if text == "0":  # In 2020 this played until --steps, which favours short episodes.
        raise argparse.ArgumentTypeError(
            "should be a whole number, 1 or more: a rollout plays a set number of episodes, such "
            "as 100, and no longer runs until --steps"
        )
    return arguments.whole(text, least=1, most=MAX_EPISODES)


def first_play_argument(options: argparse.Namespace) -> str | None:
    names: tuple[str, ...] = ("episodes", "steps", "out", "video_dir", "temperature")
    names += ("saliency", "dataset", "level", "by_level")
    given = (name for name in names if getattr(options, name) is not None)
    return next((f"--{name.replace('_', '-')}" for name in given), None)


def check_play_arguments(options: argparse.Namespace) -> None:
    """Fill in the defaults, and report any mistake now rather than after hours of training."""
    try:
        options.episodes = options.episodes or _episode_count(
            os.environ.get("EPISODES") or str(_DEFAULT_EPISODES)
        )
    except argparse.ArgumentTypeError as error:
        raise InputError(f"EPISODES {error}.") from None
    if options.out and options.out.exists():
        raise InputError(f"--out {options.out}: already there. Name a new file.")
    if options.saliency and not options.video_dir:
        raise InputError("--saliency is drawn in videos. Add --video-dir DIR.")
    if under_judge() and (options.level is not None or options.by_level):
        raise InputError(
            "the judge chooses the levels and hides them. Remove --level and --by-level."
        )
    if options.level is not None and options.level >= MAX_LEVELS:
        raise InputError(f"--level {options.level}: the last level is {MAX_LEVELS - 1}.")
    if options.dataset:
        claim_folder(options.dataset, "Name a new folder with --dataset.")
    for folder in filter(None, [options.out and options.out.parent, options.video_dir]):
        _make_folder(folder)


def run(options: argparse.Namespace) -> int:
    legacy.apply_rollout_arguments(options)
    check_play_arguments(options)
    given = options.checkpoint or os.environ.get("CHECKPOINT")
    if not given:
        given = arguments.outputs_folder(options) / arguments.chosen_experiment(options).name
    registry = PluginRegistry(arguments.submission_folder(options))
    roll_out_and_report([Path(given), *options.ensemble], options.overrides, options, registry)
    return 0


def roll_out_and_report(
    paths: list[Path], overrides: list[str], options: argparse.Namespace, registry: PluginRegistry
) -> None:
    """Play `paths` as one ensemble, and report. A path is a checkpoint or a run's folder."""
    if options.level is not None:
        keys = {"start_level": options.level, "num_levels": 1}
        overrides = [*overrides, *(f"config.env_config.{k}={v}" for k, v in keys.items())]
    found = [checkpoints_at(display_path(path), overrides) for path in paths]
    checkpoints = list({each.path.resolve(): each for some, _ in found for each in some}.values())
    for verb, each in zip(chain(["Playing"], repeat("   with")), checkpoints, strict=False):
        print(f"{verb} {display_path(each.path)}, trained for {each.steps:,} steps", flush=True)
    settings = found[0][1]
    if options.temperature is not None:
        settings = settings.model_copy(update={"temperature": options.temperature})
    stored = Document(checkpoints[0].experiment, str(checkpoints[0].path))
    check_can_play(with_overrides(stored, overrides), len(checkpoints), options)
    scores = []
    for result in _roll_out(checkpoints, settings, overrides, options, registry):
        _report(result, options, checkpoints[0].path)
        scores.append(result.score)
    if len(scores) > 1:
        print(f"Mean score over {len(scores)} games: {Estimate.mean_of(scores):.3f}")


def check_can_play(experiment: Document, members: int, options: argparse.Namespace) -> None:
    """Refuse a flag that does not suit the experiment, or an ensemble of `members` checkpoints."""
    config = experiment.section("config", "env_config").read_as(EnvConfig)
    if options.out and len(config.games) > 1 and not under_judge():
        raise InputError(
            f"--out {options.out}: each of this agent's {len(config.games)} games has a result "
            "file. Leave out --out, or play one game with --set config.env_config.env_name=GAME."
        )
    if options.level is not None and config.distribution_mode == "exploration":
        raise InputError("--level: the exploration mode has one fixed level. Remove this flag.")
    if options.saliency and experiment.section("config", "framework").data == "tf2":
        raise InputError("--saliency is drawn only for a torch model. Remove this flag.")
    if options.saliency and members > 1:
        raise InputError("--saliency is drawn for one checkpoint, not an ensemble. Name its file.")


def _report(result: Rollout, options: argparse.Namespace, checkpoint: Path) -> None:
    game, count = result.game, len(result.returns)
    if options.video_dir:
        print(f"The videos are in {options.video_dir}")
    if options.dataset:
        print(f"The dataset is in {options.dataset / game.env_name}")
    if options.by_level:
        print_report([f"{game.env_name}, by level", level_table(result)])
    print(
        f"{game.env_name} ({game.distribution_mode}, {game.levels}), "
        f"{pluralise(count, 'episode')}: return {result.mean_return:.2f}, score {result.score:.3f}"
    )
    if count > 1:
        print(EPISODE_ERROR)
    for caveat in result.caveats:
        print(f"Not the rules' score: {caveat}.")
    if result.episodes_wanted < 100 and options.level is None:
        print("So few episodes give only a rough score. The rules play 1,000: add --episodes 1000.")
    out = options.out or _default_out(checkpoint, game.env_name)
    result.write(out)
    print(f"Saved {display_path(out)}")


def _roll_out(
    checkpoints: list[Checkpoint],
    settings: RolloutSettings,
    overrides: list[str],
    options: argparse.Namespace,
    registry: PluginRegistry,
) -> Iterator[Rollout]:
    if any(each.experiment["config"]["framework"] == "tf2" for each in checkpoints):
        use_tensorflow(registry.submission)  # Before RLlib is imported.
    with ThreadPoolExecutor(1) as background:
        if not under_judge():  # The engine decodes its images while torch is imported.
            library.load()
            background.submit(library.initialise_engine)
        from procgen_kit.training.rollout import RolloutOptions, run_rollouts

    wanted = options.episodes
    rollout_options = RolloutOptions(
        wanted,
        secrets.randbits(31) if options.seed is None else options.seed,
        settings.temperature,
        options.steps,
        options.video_dir,
        lambda done: display.show(done / wanted, f"{done:,}/{wanted:,} episodes"),
        settings.repeat_penalty,
        bool(options.saliency),
        options.dataset,
    )
    rollouts = run_rollouts(checkpoints, overrides, registry, rollout_options)
    while True:
        with ProgressDisplay(plain=options.debug) as display:  # One progress bar for each game.
            try:
                rollout = next(rollouts, None)
            except Exception as error:
                if options.debug or isinstance(error, Failure):
                    raise
                why = locate_error(error, registry.submission)
                raise Failure(f"Rollout failed: {why}\nAdd --debug for the traceback.") from None
        if rollout is None:
            return
        yield rollout


def _default_out(checkpoint: Path, game: str) -> Path:
    parent = checkpoint.absolute().parent
    folder = (parent.parent if parent.name == "checkpoints" else parent) / "rollouts"
    _make_folder(folder)
    return next(path for path in dated_names(folder, game, ".json") if not path.exists())


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Name a writable folder.") from None
