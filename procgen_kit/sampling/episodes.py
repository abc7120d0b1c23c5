"""Play whole episodes with one policy or an ensemble, and optionally record videos of them."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evaluator.games.engine import LocalSource
from evaluator.games.interface import (
    BudgetSpent,
    Episode,
    Games,
    GameSource,
    StepResult,
    episodes_per_slot,
)
from evaluator.games.settings import MAX_LEVELS
from evaluator.proxy.videos import write_video
from procgen_kit.experiment.settings import AlgorithmSettings, EnvConfig
from procgen_kit.learning.columns import Columns, select_rows
from procgen_kit.learning.seeds import wrapper_seeds
from procgen_kit.sampling.batched import BatchedEnv
from procgen_kit.sampling.make_env import EnvFactory, make_env
from procgen_kit.sampling.repeats import RepeatCounter
from procgen_kit.sampling.sampler import Act, EnvState, checked_act, sample_actions
from procgen_kit.sampling.wrapper_state import WrapperStates, load_wrapper_states

MAX_ROLLOUT_ENVS = 64
MAX_VIDEOS = 8


def play_episodes(
    env: BatchedEnv,
    source: GameSource,
    act: Act,
    count: int,
    *,
    seed: np.random.SeedSequence,
    temperature: float = 1.0,
    repeat_penalty: float = 0.0,
    on_progress: Callable[[int], None] = lambda episodes_done: None,
) -> list[Episode]:
    """Play `count` episodes, a fixed number per env. Return fewer if the budget runs out."""
    remaining = episodes_per_slot(count, env.num_envs)
    generator = torch.Generator().manual_seed(seed.spawn(1)[0].generate_state(1).item())
    env_state = EnvState(env)
    repeats = RepeatCounter(env.num_envs, int(env.action_space.n)) if repeat_penalty else None
    played: list[Episode] = []
    while remaining.any():
        active = remaining > 0
        inputs = env_state.inputs if active.all() else select_rows(env_state.inputs, active)
        logits, _, *state = checked_act(act, inputs)
        if state:
            env_state.remember(state[0], active)
        if repeats:
            counts = repeats.look_up(active.nonzero()[0], inputs["obs"], inputs["episode_starts"])
            logits = logits - repeat_penalty * torch.from_numpy(counts)
        actions = np.zeros(env.num_envs, np.int64)  # Finished envs must still be stepped.
        actions[active] = sample_actions(logits, temperature, generator).numpy()
        if repeats:
            repeats.add(actions[active])
        try:
            env_state.advance(actions)
        except BudgetSpent:
            break
        for episode in source.take_episodes():
            if remaining[episode.slot]:
                remaining[episode.slot] -= 1
                played.append(episode)
        on_progress(len(played))
    return played


def unseen_levels(config: EnvConfig) -> EnvConfig:
    """Return `config` set to the levels above or below the training range, whichever are more."""
    first = config.start_level
    end = first + config.num_levels if config.num_levels else MAX_LEVELS
    start, count = (end, MAX_LEVELS - end) if MAX_LEVELS - end >= first else (0, first)
    # If training uses all levels, none is held out, so evaluate on all of them.
    levels = {"start_level": start, "num_levels": count} if count else {}
    return config.model_copy(update=levels | {"use_sequential_levels": False})


def play_unseen_levels(
    factory: EnvFactory,
    settings: AlgorithmSettings,
    wrapper_states: WrapperStates,
    act: Act,
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None],
) -> list[Episode]:
    """Evaluate on held-out levels. These steps are not trained on or counted against the budget."""
    count = settings.evaluation_duration
    with closing(LocalSource(seed)) as source:
        config = unseen_levels(settings.env_config)
        envs = min(count, MAX_ROLLOUT_ENVS)
        env = make_env(factory, config, source, envs, rollout=True, seeds=wrapper_seeds(seed))
        load_wrapper_states(env, wrapper_states)
        return play_episodes(
            env, source, act, count, seed=seed, on_progress=lambda done: on_progress(done / count)
        )


class Ensemble:
    """Averages several policies' action probabilities. Each recurrent member has its own state."""

    def __init__(self, members: Sequence[Act]) -> None:
        self._members = members
        self._state_sizes = [0] * len(members)

    def __call__(self, inputs: Columns) -> tuple[Tensor, ...]:
        shared = {name: column for name, column in inputs.items() if name != "state"}
        outputs, start = [], 0
        for act, size in zip(self._members, self._state_sizes, strict=True):
            member_state = {"state": inputs["state"][:, start : start + size]} if size else {}
            outputs.append(act(shared | member_state))
            start += size
        self._state_sizes = [each[2].shape[1] if len(each) > 2 else 0 for each in outputs]
        logits = torch.stack([each[0].log_softmax(-1) for each in outputs]).logsumexp(0)
        values = torch.stack([each[1] for each in outputs]).mean(0)
        states = [each[2] for each in outputs if len(each) > 2]
        return (logits, values, torch.cat(states, dim=1)) if states else (logits, values)


class VideoRecorder:
    """A `GameSource.on_step` callback that records the first episode of the first `slots` envs."""

    def __init__(self, folder: Path, game: str, slots: int = MAX_VIDEOS) -> None:
        self._folder, self._game = folder, game
        self._frames: dict[int, list[NDArray[np.uint8]]] = {slot: [] for slot in range(slots)}

    @property
    def recording(self) -> bool:
        return bool(self._frames)

    def __call__(self, games: Games, step: StepResult) -> None:
        for slot in list(self._frames):
            if (i := slot - games.first_slot) not in range(games.count):
                continue
            self._frames[slot].append(step.frames[i].copy())
            if step.ends[i]:
                self._write(self._frames.pop(slot))

    def _write(self, frames: list[NDArray[np.uint8]]) -> None:
        number = 1
        while (path := self._folder / f"{self._game}-{number:03}.mp4").exists():
            number += 1
        write_video(frames, path, size=512, crf=25)
