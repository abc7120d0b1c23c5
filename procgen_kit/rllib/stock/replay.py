"""What DQN's replay holds, and how large that is."""

import math
from contextlib import closing
from typing import Any

import numpy as np
import psutil
import tree

from evaluator.documents.errors import InputError
from evaluator.limits.memory import GIB
from evaluator.rules.rules import load_rules
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.learning.network import Columns, select_rows
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import locate_error
from procgen_kit.sampling.games import BlankSource
from procgen_kit.sampling.make_env import EnvFactory, make_env

_REPLAY_OVERHEAD = 2500  # Bytes of Python objects per stored step: RLlib keeps a SampleBatch for each.


def transitions(steps: Columns, n: int, gamma: float) -> Columns:
    """Convert [T + n, N] steps to [T, N] n-step transitions, which stop at an episode's end."""
    length = len(steps["actions"]) - n
    rewards = np.zeros_like(steps["rewards"][:length])
    ended = np.zeros_like(steps["terminateds"][:length])
    for ahead in range(n):
        rewards += gamma**ahead * steps["rewards"][ahead : ahead + length] * ~ended
        ended |= steps["terminateds"][ahead : ahead + length]
    new_obs = select_rows(steps["obs"], slice(n, None))
    n_step = {"rewards": rewards, "terminateds": ended, "new_obs": new_obs}
    return select_rows(steps, slice(length)) | n_step


def replay_note(experiment: Experiment, registry: PluginRegistry) -> str:
    s: Any = experiment.config
    steps = min(s.replay_capacity, experiment.stop.timesteps_total or math.inf)
    gib = steps * (2 * _observation_bytes(experiment, registry) + _REPLAY_OVERHEAD) / GIB
    note = f"a full replay buffer holds {steps:,} steps of two observations each: {gib:,.1f} GiB"
    note += " before compression, whose effect varies by game." if s.compress_observations else "."
    memories = {"this machine": psutil.virtual_memory().total / GIB}
    memories["the rules' instance"] = load_rules("full").instance.memory_gib
    # Allow about 2 GiB for the training process itself.
    if short := [f"{name} has {size:.0f}" for name, size in memories.items() if gib + 2 > size]:
        fix = "" if s.compress_observations else ", or set compress_observations: true"
        note += f"\n  That may not fit: {', and '.join(short)}. Lower replay_capacity{fix}."
    return note


def _observation_bytes(experiment: Experiment, registry: PluginRegistry) -> int:
    try:
        with closing(BlankSource()) as source:
            factory = EnvFactory.of(experiment, registry)
            env = make_env(factory, experiment.config.env_config, source, 1, rollout=False)
            return sum(array.nbytes for array in tree.flatten(env.reset()))
    except Exception as error:
        raise InputError(
            f"the env cannot be built: {locate_error(error, registry.submission)}"
        ) from None
