"""A trained policy as a Python object."""

import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NoReturn

import gymnasium
import numpy as np
import torch
import tree
from numpy.typing import ArrayLike, NDArray

from evaluator.documents.document import Document
from evaluator.documents.errors import Failure, InputError
from evaluator.games.interface import GameSource
from procgen_kit.agents.vector_env import AgentVectorEnv
from procgen_kit.experiment.experiment import check_experiment
from procgen_kit.experiment.settings import EnvConfig
from procgen_kit.learning.columns import Columns, count_rows
from procgen_kit.learning.saliency import saliency, with_saliency_beside
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.sampling.batched import BatchedEnv
from procgen_kit.sampling.games import BlankSource
from procgen_kit.sampling.make_env import EnvFactory, make_env
from procgen_kit.sampling.sampler import checked_act, sample_actions
from procgen_kit.sampling.wrapper_state import load_wrapper_states, states_for_games
from procgen_kit.training.rollout import experiment_of, load_policy


class Agent:
    """Create one with `procgen_kit.load`.

    Each method takes a batch of observations from `make_env`, or a single one. `episode_starts`
    marks the observations that begin an episode, and is needed only by a model with memory.
    """

    def __init__(
        self, checkpoint: Checkpoint, overrides: list[str], registry: PluginRegistry
    ) -> None:
        self.checkpoint = checkpoint.path
        self.steps = checkpoint.steps
        self._experiment = experiment_of(checkpoint, overrides, registry)
        self._registry = registry
        self._lock = threading.Lock()  # A model keeps its latest outputs in its attributes.
        self.games = self._experiment.config.env_config.games
        state = checkpoint.state()
        self._wrapper_states = state["wrappers"]
        config = self._experiment.config.env_config.for_game(self.games[0])
        with closing(BlankSource()) as source:
            env = self._wrapped_envs(config, source, 1, None)
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        with torch.random.fork_rng([]):  # Initial weights must not use up the caller's seed.
            self.policy = load_policy(self._experiment, state, registry, env)
        network = getattr(self.policy, "acting_network", self.policy)
        model = network.model
        self.module = model.network if hasattr(model, "option_names") else model
        if isinstance(model, torch.nn.Module):
            model.eval()
        self._has_memory = bool(model.get_initial_state()) or self._reads_previous_action()
        self._memory: Columns = {}

    def __repr__(self) -> str:
        return f"<Agent of {self._experiment.name}: {', '.join(self.games)}, {self.steps:,} steps>"

    def __reduce__(self) -> NoReturn:
        raise Failure(
            "an Agent cannot be copied or pickled. Call procgen_kit.load(agent.checkpoint) for "
            "another, in any process, or copy agent.module."
        )

    def act(
        self,
        observations: Any,
        episode_starts: ArrayLike | None = None,
        *,
        temperature: float = 1.0,
    ) -> Any:
        """Sample actions from softmax(logits / temperature), and advance the model's memory."""
        if not temperature >= 0:
            raise InputError(f"temperature should be 0 or more, not {temperature!r}.")
        inputs, index = self._inputs(observations, episode_starts)
        logits, _, *state = self._outputs(inputs)
        actions = sample_actions(logits, temperature).numpy()
        self._memory = {"prev_actions": actions.copy()}
        if state:
            self._memory["state"] = state[0].numpy().copy()
        return actions[index]

    def probabilities(self, observations: Any, episode_starts: ArrayLike | None = None) -> Any:
        """Return the action probabilities [N, A] at temperature 1."""
        inputs, index = self._inputs(observations, episode_starts)
        return self._outputs(inputs)[0].softmax(-1).numpy()[index]

    def values(self, observations: Any, episode_starts: ArrayLike | None = None) -> Any:
        """Return the value estimates [N], in the units of the rewards that were trained on."""
        inputs, index = self._inputs(observations, episode_starts)
        return self._outputs(inputs)[1].numpy()[index]

    def saliency(self, observations: Any, episode_starts: ArrayLike | None = None) -> Any:
        """Return [N, height, width] maps, from 0 to 1, of each pixel's effect on the choice."""
        inputs, index = self._inputs(observations, episode_starts)
        with self._lock:
            return saliency(self.policy, inputs)[index]

    @staticmethod
    def draw_saliency(image: NDArray[np.uint8], saliency_map: NDArray[Any]) -> NDArray[np.uint8]:
        """Return an RGB image of any size, beside a copy on which its saliency map is drawn."""
        return with_saliency_beside(image, saliency_map)

    def make_env(
        self,
        num_envs: int = 1,
        seed: int | None = None,
        render_mode: str | None = None,
        **game_settings: Any,
    ) -> gymnasium.vector.VectorEnv[Any, Any, Any]:
        """Return a vector env with this agent's wrappers and their state, on all levels.

        `game_settings` are keys of `env_config`, such as `env_name` and `num_levels`.
        """
        document = Document(self._experiment.resolved(), "make_env")
        for key, value in game_settings.items():
            document = document.replacing(["config", "env_config", key], value, "make_env")
        # The experiment's own number of envs need not suit these games.
        document = document.replacing(["config", "overlap_sampling"], False)
        games = document.section("config", "env_config").read_as(EnvConfig).games
        one_game = document.replacing(["config", "env_config", "env_name"], games[0])
        checked = check_experiment(
            self._experiment.name, one_game, self._registry, stored=not game_settings
        )
        config = checked.config.env_config.model_copy(update={"env_name": games})
        return AgentVectorEnv(self._wrapped_envs, config, num_envs, seed, render_mode)

    def _outputs(self, inputs: Columns) -> tuple[torch.Tensor, ...]:
        with self._lock:
            return checked_act(self.policy.act, inputs)

    def _reads_previous_action(self) -> bool:
        """Test the outputs, because the shipped networks accept that input even if it is unused."""
        count = int(self.action_space.n)
        space = gymnasium.vector.utils.batch_space(self.observation_space, count)
        inputs = {"obs": space.sample(), "episode_starts": np.zeros(count, bool)}
        outputs = []
        for actions in (np.zeros(count, np.int64), np.arange(count)):
            with torch.random.fork_rng([]):  # Noisy layers must draw the same noise in both passes.
                returned = self._outputs(inputs | {"prev_actions": actions})
            outputs.append(torch.column_stack(returned))
        return not torch.equal(*outputs)

    def _wrapped_envs(
        self, config: EnvConfig, source: GameSource, count: int, seeds: np.random.Generator | None
    ) -> BatchedEnv:
        factory = EnvFactory.of(self._experiment, self._registry)
        env = make_env(factory, config, source, count, rollout=True, seeds=seeds)
        load_wrapper_states(
            env, states_for_games(self._wrapper_states, config.games), training=False
        )
        return env

    def _inputs(self, observations: Any, episode_starts: ArrayLike | None) -> tuple[Columns, Any]:
        """Return the network's inputs, and the index that gives results the observations' shape."""
        if self._has_memory and episode_starts is None:
            raise InputError(
                "this model remembers earlier steps, so it needs episode_starts: True after "
                "reset(), and then the `terminated` flags of the latest step."
            )
        batch, is_single = _as_batch(observations, self.observation_space)
        count = count_rows(batch)
        starts = np.asarray(True if episode_starts is None else episode_starts)
        is_one_flag = starts.ndim == 0 and starts.dtype == bool
        if starts.shape != (count,) and not is_one_flag:
            raise InputError(
                f"episode_starts should be True, False or {count} flags, not "
                f"{episode_starts!r:.60}. To set the temperature, write temperature=..."
            )
        starts = np.broadcast_to(starts, count).astype(bool)
        memory = self._memory if self._memory and count_rows(self._memory) == count else {}
        if self._has_memory and not memory and not starts.all():
            raise InputError(
                f"this model has no memory of {count} envs. Begin with episode_starts=True."
            )
        previous = np.where(starts, 0, memory.get("prev_actions", 0))
        inputs = memory | {"obs": batch, "episode_starts": starts, "prev_actions": previous}
        return inputs, 0 if is_single else slice(None)


def _as_batch(observations: Any, space: gymnasium.Space[Any]) -> tuple[Any, bool]:
    """Return `observations` as arrays with a leading axis, and whether that axis was added."""
    blank = gymnasium.vector.utils.create_empty_array(space)
    problem = InputError(
        f"this agent takes observations from {space}, or a batch of them. "
        "Get them from agent.make_env(), which applies the agent's wrappers."
    )
    try:
        arrays = tree.map_structure_up_to(blank, _to_numpy, observations)
    except (TypeError, ValueError):
        raise problem from None
    pairs: Sequence[Any] = list(zip(tree.flatten(arrays), tree.flatten(blank), strict=True))
    if any(given.dtype.kind == "f" and like.dtype.kind != "f" for given, like in pairs):
        raise problem  # Frames that were already scaled to 0..1 would look black.
    is_single = all(given.shape == like.shape[1:] for given, like in pairs)
    if not is_single and any(given.shape[1:] != like.shape[1:] for given, like in pairs):
        raise problem

    def convert(given: Any, like: Any) -> Any:
        return np.array(given[None] if is_single else given, like.dtype, order="C")

    return tree.map_structure(convert, arrays, blank), is_single


def _to_numpy(array: Any) -> NDArray[Any]:
    return array.numpy(force=True) if isinstance(array, torch.Tensor) else np.asarray(array)
