"""Play whole episodes with one policy or an ensemble."""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from evaluator.games.engine import LocalSource
from evaluator.games.interface import (
    BudgetSpent,
    Episode,
    GameSource,
)
from evaluator.games.library import under_judge
from evaluator.games.settings import MAX_LEVELS
from procgen_kit.experiment.settings import EnvConfig
from procgen_kit.learning.columns import Columns, select_rows
from procgen_kit.learning.seeds import wrapper_seeds
from procgen_kit.sampling.batched import BatchedEnv
from procgen_kit.sampling.episode_quota import EpisodeQuota
from procgen_kit.sampling.make_env import EnvFactory, make_env
from procgen_kit.sampling.repeats import RepeatCounter
from procgen_kit.sampling.sampler import Act, EnvState, checked_act, sample_actions
from procgen_kit.sampling.wrapper_state import WrapperStates, load_wrapper_states, states_for_games

ROLLOUT_ENVS = 64
_MIN_EPISODES_FOR_MORE_ENVS = 512


def count_rollout_envs(episodes: int) -> int:
    """A long local rollout has twice the envs, which share the fixed cost of an acting pass."""
    if episodes >= _MIN_EPISODES_FOR_MORE_ENVS and not under_judge():
        return 2 * ROLLOUT_ENVS
    return min(episodes, ROLLOUT_ENVS)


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
    before_step: Callable[[Columns], None] = lambda inputs: None,
) -> list[Episode]:
    """Play `count` episodes, chosen as `EpisodeQuota` says. Return fewer if the budget runs out."""
    quota = EpisodeQuota(count, env.num_envs)
    generator = torch.Generator().manual_seed(seed.spawn(1)[0].generate_state(1).item())
    env_state = EnvState(env)
    repeats = RepeatCounter(env.num_envs, int(env.action_space.n)) if repeat_penalty else None
    played: list[Episode] = []
    while quota.playing.any():
        before_step(env_state.inputs)
        active = quota.playing.copy()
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
            if quota.playing[episode.slot]:
                quota.end_episode(episode.slot)
                played.append(episode)
        on_progress(len(played))
    return played


def unseen_levels(config: EnvConfig) -> EnvConfig:
    """Return `config` set to the levels above or below the training range, whichever are more."""
    training = config.level_range
    unseen = max(range(training.stop, MAX_LEVELS), range(training.start), key=len)
    # If training uses all levels, none is held out, so evaluate on all of them.
    levels = {"start_level": unseen.start, "num_levels": len(unseen)} if unseen else {}
    return config.model_copy(update=levels | {"use_sequential_levels": False})


def play_test_episodes(
    factory: EnvFactory,
    config: EnvConfig,
    wrapper_states: WrapperStates,
    act: Act,
    count: int,
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None],
) -> list[Episode]:
    """Test on one game. These steps are not trained on or counted against the budget."""
    with closing(LocalSource(seed)) as source:
        envs = min(count, ROLLOUT_ENVS)
        env = make_env(factory, config, source, envs, rollout=True, seeds=wrapper_seeds(seed))
        load_wrapper_states(env, states_for_games(wrapper_states, config.games), training=False)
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
