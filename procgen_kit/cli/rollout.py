"""Play a checkpoint on all of its game's levels, and print its score.

examples:
  procgen-kit rollout --episodes 1000
  procgen-kit rollout outputs/smoke --greedy --video-dir videos
  procgen-kit rollout --set config.env_config.num_levels=200 --out training-levels.json
"""

import argparse
import os
import secrets
import time
from pathlib import Path

from evaluator import __version__
from evaluator.documents.document import Document
from evaluator.documents.errors import Failure, InputError
from evaluator.games.library import library_hash
from procgen_kit.cli import arguments
from procgen_kit.cli.arguments import shown
from procgen_kit.cli.display import Display
from procgen_kit.experiment.experiment import Experiment, check
from procgen_kit.experiment.file import with_overrides
from procgen_kit.plugins.blame import blame
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.folder import dated_names, find_checkpoint
from procgen_kit.runs.rollouts import Rollout

_DEFAULT_EPISODES = 5
_ALL_LEVELS = [
    "config.env_config.num_levels=0",
    "config.env_config.start_level=0",
    "config.env_config.use_sequential_levels=false",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=Path,
        nargs="?",
        help="a checkpoint or a run's folder (default: $CHECKPOINT, or the experiment's latest)",
    )
    add_play_arguments(parser)
    arguments.add_overrides(parser)
    arguments.add_experiment(parser)


def add_play_arguments(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--episodes",
        type=arguments.positive,
        metavar="N",
        help=f"how many to play (default: $EPISODES, or {_DEFAULT_EPISODES}; the rules play 1,000)",
    )
    parser.add_argument(
        "--steps", type=arguments.positive, metavar="N", help="stop early, after this many steps"
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the JSON result (default: in the run's rollouts/)"
    )
    parser.add_argument(
        "--video-dir", type=Path, metavar="DIR", help="film up to 8 episodes, as MP4"
    )
    parser.add_argument(
        "--seed", type=arguments.whole, metavar="N", help="fixes the levels and actions played"
    )
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument(
        "--temperature",
        type=arguments.non_negative,
        metavar="T",
        help="sample from softmax(logits / T) (default: 1, as in training)",
    )
    actions.add_argument(
        "--greedy",
        action="store_const",
        const=0.0,
        dest="temperature",
        help="always take the likeliest action: a temperature of 0",
    )


def first_play_argument(options: argparse.Namespace) -> str | None:
    names = ("episodes", "steps", "out", "video_dir", "seed", "temperature")
    given = (name for name in names if getattr(options, name) is not None)
    return next((f"--{name.replace('_', '-')}" for name in given), None)


def check_play_arguments(options: argparse.Namespace) -> None:
    """Fill in the defaults, and find any fault now, not after hours of training."""
    try:
        options.episodes = options.episodes or arguments.positive(
            os.environ.get("EPISODES") or str(_DEFAULT_EPISODES)
        )
    except argparse.ArgumentTypeError as error:
        raise InputError(f"EPISODES {error}.") from None
    if options.out and options.out.exists():
        raise InputError(f"--out {options.out}: already there. Name a new file.")
    for folder in filter(None, [options.out and options.out.parent, options.video_dir]):
        _make_folder(folder)


def run(options: argparse.Namespace) -> int:
    check_play_arguments(options)
    given = options.checkpoint or os.environ.get("CHECKPOINT")
    if not given:
        given = arguments.outputs_folder(options) / arguments.chosen_experiment(options)[0]
    catalogue = Catalogue(arguments.submission_folder(options))
    play(find_checkpoint(shown(Path(given))), options.overrides, options, catalogue)
    return 0


def play(
    path: Path, overrides: list[str], options: argparse.Namespace, catalogue: Catalogue
) -> None:
    checkpoint = Checkpoint.open(path)
    print(f"Playing {shown(path)}, trained for {checkpoint.steps:,} steps", flush=True)
    document = with_overrides(Document(checkpoint.experiment, str(path)), _ALL_LEVELS + overrides)
    result = _played(checkpoint, check(checkpoint.name, document, catalogue), options, catalogue)
    game, count = result.game, len(result.returns)
    print(
        f"{game.env_name} ({game.distribution_mode}, {game.levels}), {count:,} episodes: "
        f"return {result.mean_return:.2f}, score {result.score:.3f}"
    )
    for caveat in result.caveats:
        print(f"Not the rules' score: {caveat}.")
    if result.episodes_wanted < 100:
        print("So few episodes give a rough score. The rules play 1,000: add --episodes 1000.")
    out = options.out or _default_out(path, game.env_name)
    result.write(out)
    print(f"Saved {shown(out)}")


def _played(
    checkpoint: Checkpoint,
    experiment: Experiment,
    options: argparse.Namespace,
    catalogue: Catalogue,
) -> Rollout:
    from procgen_kit.rllib.playing import Play, play_checkpoint
    from procgen_kit.sampling.videos import Camera

    game, wanted = experiment.config.env_config.game, options.episodes
    camera = Camera(options.video_dir, game.env_name) if options.video_dir else None
    with Display() as display:
        how = Play(
            wanted,
            secrets.randbits(31) if options.seed is None else options.seed,
            1.0 if options.temperature is None else options.temperature,
            options.steps,
            camera,
            lambda done: display.show(done / wanted, f"{done:,}/{wanted:,} episodes"),
        )
        try:
            episodes = play_checkpoint(checkpoint, experiment, catalogue, how)
        except Exception as error:
            raise Failure(f"Rollout failed: {blame(error, catalogue.submission)}") from None
    if not episodes:
        raise InputError(f"--steps {options.steps}: no episode ended in so few. Raise it.")
    if camera:
        print(f"Filmed {len(camera.videos)} episodes into {options.video_dir}")
    return Rollout(
        experiment=checkpoint.name,
        checkpoint=str(checkpoint.path.resolve()),
        trained_steps=checkpoint.steps,
        game=game,
        temperature=how.temperature,
        seed=how.seed,
        episodes_wanted=wanted,
        returns=tuple(episode.raw_return for episode in episodes),
        lengths=tuple(episode.steps for episode in episodes),
        finished=time.time(),
        kit_version=__version__,
        engine_sha256=library_hash(),
    )


def _default_out(checkpoint: Path, game: str) -> Path:
    parent = checkpoint.absolute().parent
    folder = (parent.parent if parent.name == "checkpoints" else parent) / "rollouts"
    _make_folder(folder)
    return next(path for path in dated_names(folder, game, ".json") if not path.exists())


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{folder}: {error.strerror}. Name a folder that can be written."
        ) from None
