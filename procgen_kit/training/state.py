"""What a checkpoint holds, and how a run is put back as it was. docs/formats.md lists the keys."""

from typing import Any
from unittest import mock

from procgen_kit.learning.seeds import generator_states, load_generator_states
from procgen_kit.notes import note
from procgen_kit.plugins.attributes import AttributeSaver, restore_attributes
from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.batched import BatchedAlgorithm
from procgen_kit.rllib.policy_attributes import PolicySaver, restore_policy_attributes
from procgen_kit.runs.callbacks import Callbacks
from procgen_kit.runs.checkpoints import StoredOnce, instances_in, schedule_time
from procgen_kit.training.envs import TrainingEnvs


class RunState:
    def __init__(self, envs: TrainingEnvs, algorithm: KitAlgorithm, callbacks: Callbacks) -> None:
        """Call this while the plugins are as they were constructed."""
        self._envs, self._algorithm, self._callbacks = envs, algorithm, callbacks
        self._callbacks_name = algorithm.settings.callbacks
        policy = algorithm.get_policy()
        self.policy_saver = PolicySaver(policy)
        self._callbacks_saver = AttributeSaver(callbacks, [algorithm, policy, policy.model])
        self._algorithm_saver = None
        if isinstance(algorithm, BatchedAlgorithm):
            self._algorithm_saver = AttributeSaver(
                algorithm,
                saved_by_kit=[callbacks, policy, policy.model],
                ignored=algorithm.rllib_attributes,
                stand_ins={"get_policy": mock.MagicMock()},
            )

    def state_dict(self, budget_used: float) -> dict[str, Any]:
        """An attribute of a plugin that cannot be saved is replaced by a `NotSaved`."""
        envs, name = self._envs, self._callbacks_name
        generators = generator_states()
        state = self._algorithm.state_dict() | {
            "wrappers": envs.wrapper_states(),
            "callbacks": {name: self._callbacks.state_dict()},
            "level_sampler": envs.level_samplers and envs.level_samplers.state_dict(),
            "attributes": {
                "policy": self.policy_saver.unsaved(),
                "algorithm": self._algorithm_saver.unsaved(["policy"])
                if self._algorithm_saver
                else {},
                "callbacks": {name: self._callbacks_saver.unsaved()},
            },
            "tally": envs.counters.state_dict(),
            "generators": generators,
            "budget_used": budget_used,
            "each_model_option": self._algorithm.spec.each_model_option,
        }
        load_generator_states(generators)  # So that how often a run saves does not change it.
        return state

    def load_state_dict(self, state: dict[str, Any], same_run: bool) -> None:
        algorithm, name = self._algorithm, self._callbacks_name
        attributes = state.get("attributes", {})
        algorithm.get_policy().now = schedule_time(state, algorithm.settings)
        algorithm.load_state_dict(state)
        restore_policy_attributes(algorithm.get_policy(), attributes.get("policy", {}))
        restore_attributes(algorithm, attributes.get("algorithm", {}))
        if name in state["callbacks"]:
            self._callbacks.load_state_dict(state["callbacks"][name])
            restore_attributes(self._callbacks, attributes.get("callbacks", {}).get(name, {}))
        self._envs.load_wrapper_states(state["wrappers"])
        if same_run:  # `--restore` starts a new run, which keeps its own seed.
            load_generator_states(state["generators"])
        elif state["policy"].get("optimizers") == []:
            note("the checkpoint has no optimiser state, so any optimiser starts fresh.")
        if missing := sum(not data.exists for data in instances_in(state, StoredOnce)):
            why = "they are no longer in the run's replay/" if same_run else "this is a new run"
            note(f"the replay buffer starts without {missing:,} of its batches, because {why}.")
