"""Build RLlib's `AlgorithmConfig`, or a standalone policy, from an experiment."""

import copy
from typing import Any

from procgen_kit.experiment.experiment import Experiment
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import PluginKind
from procgen_kit.rllib.model_options import with_options
from procgen_kit.sampling.batched import BatchedEnv


def rllib_config(
    algorithm: Any,
    experiment: Experiment,
    registry: PluginRegistry,
    env: BatchedEnv,
    gpus: float,
    each_model_option: bool = True,
) -> Any:
    """Build the config. It has no env and no seed, because the kit samples and seeds by itself.

    `each_model_option` is false only for an old checkpoint's model: see `with_options`.
    """
    settings = experiment.config
    options = settings.model.custom_model_config
    model_class = registry.load(PluginKind.MODEL, settings.model.custom_model)
    model = copy.deepcopy(settings.model.rllib_options) | {
        "custom_model": with_options(model_class, each_model_option),
        "custom_model_config": copy.deepcopy(options),
        "custom_options": copy.deepcopy(options),  # The key that models from 2020 read.
        "max_seq_len": settings.model.max_seq_len,
    }
    config = algorithm.get_default_config()
    config.exploration_config = config.exploration_config or {"type": "StochasticSampling"}
    (
        config.api_stack(
            enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
        )
        .framework(settings.framework, eager_tracing=True)
        .environment(observation_space=env.observation_space, action_space=env.action_space)
        .env_runners(num_env_runners=0)
        .resources(num_gpus=gpus)
        .training(model=model, lr=settings.lr)
        .experimental(_disable_preprocessor_api=True)  # Keeps frames as uint8 images.
        .debugging(log_sys_usage=False)
    )
    config.settings, config.registry = settings, registry
    config.each_model_option, config.idle_action = each_model_option, env.idle_action
    return algorithm.configure(config)


def build_policy(
    experiment: Experiment,
    registry: PluginRegistry,
    env: BatchedEnv,
    gpus: float,
    each_model_option: bool = True,
) -> Any:
    """Build the experiment's policy without an algorithm, ready to have weights loaded into it."""
    algorithm = registry.load(PluginKind.ALGORITHM, experiment.run)
    config = rllib_config(algorithm, experiment, registry, env, gpus, each_model_option)
    policy_class = algorithm.get_default_policy_class(config)
    return policy_class(env.observation_space, env.action_space, config.to_dict())


def tensor_batch(policy: Any, columns: dict[str, Any]) -> Any:
    """Wrap arrays in a `SampleBatch` that yields them as tensors of the policy's framework."""
    return policy._lazy_tensor_dict(columns)
