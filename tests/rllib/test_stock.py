"""RLlib's built-in IMPALA, APPO and DQN. tests/judging runs them under the judge."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

import procgen_kit
from evaluator.documents.errors import Failure, InputError
from procgen_kit.learning.adam import Adam
from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.rllib.stock.dqn import transitions
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sampling.batched import BatchedWrapper
from procgen_kit.sampling.sampler import EnvState

DQN = (
    "run=DQN",
    "config.fragments_per_batch=1",
    "config.learning_starts=32",
    "config.training_intensity=1",
)
RAINBOW = (
    *DQN,
    "config.num_atoms=11",
    "config.v_min=0",
    "config.v_max=1",
    "config.noisy=true",
    "config.n_step=3",
    "config.compress_observations=true",
)
PLAIN_DQN = (
    *DQN,
    "config.prioritized_replay=false",
    "config.dueling=false",
    "config.double_q=false",
)


class NameTheColour(BatchedWrapper):
    """One-step episodes that reward the action matching the colour of the image."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.action_space = Box(0, 255, (2, 2, 3), np.uint8), Discrete(3)
        self.rng = np.random.default_rng(0)

    def reset(self):
        self.colours = self.rng.integers(3, size=self.num_envs)
        return np.tile(255 * np.eye(3, dtype=np.uint8)[self.colours, None, None], (2, 2, 1))

    def step(self, actions):
        self.env.step(actions)
        rewards = (actions == self.colours).astype(np.float32)
        return self.reset(), rewards, np.ones(self.num_envs, bool)


@pytest.fixture(autouse=True)
def _remove_ppo_keys(tiny):
    register_wrapper("name_the_colour", NameTheColour)
    tiny.write_text(tiny.read_text().replace("    num_epochs: 2\n", ""))


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [["run=IMPALA"], ["run=APPO"], RAINBOW, PLAIN_DQN], ids=str)
def test_algorithm_learns_a_small_task(train, overrides):
    algorithm = train(
        *("config.wrappers=[name_the_colour]", "stop.timesteps_total=3072", "checkpoint_freq=0"),
        *(
            "config.model.custom_model_config={channels: [16], blocks: 0}",
            "config.lr=2e-3",
            *overrides,
        ),
    )
    task = algorithm.envs.env
    while not isinstance(task, NameTheColour):
        task = task.env
    for _ in range(5):
        assert (
            algorithm.policy.act(EnvState(task).inputs)[0].argmax(1).numpy() == task.colours
        ).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", [["run=IMPALA"], ["run=APPO", "config.use_kl_loss=true"], RAINBOW], ids=str
)
def test_algorithm_respects_the_step_limit_and_resumes_its_full_state(train, build, overrides):
    first = train(*overrides, "stop.timesteps_total=300")
    rows = read_metrics(first.spec.run.path)
    assert [row["timesteps_total"] for row in rows] == [64, 128, 192, 256]
    assert rows[-1]["learner"]["cur_lr"] == 5e-4
    saved = first.policy.state_dict()
    assert saved["optimizers"][0] and bool(saved["targets"]) == (overrides[0] != "run=IMPALA")
    torch.testing.assert_close(
        build("stop.timesteps_total=400", resume=True).policy.state_dict(), saved
    )


def test_dqn_passes_model_options_and_anneals_epsilon_by_steps(train):
    algorithm = train(*DQN, "config.epsilon_timesteps=128", "config.final_epsilon=0.2")
    assert algorithm.policy.model.network.hidden.out_features == 16
    rows = [row["learner"] for row in read_metrics(algorithm.spec.run.path)]
    assert [row["epsilon"] for row in rows] == pytest.approx([1, 0.6, 0.2, 0.2])
    assert [row["replay_size"] for row in rows] == [60, 124, 188, 252]
    probabilities = (
        algorithm.policy.act({"obs": np.zeros((4, 64, 64, 3), np.uint8)})[0]
        .softmax(-1)
        .sort()
        .values
    )
    assert torch.allclose(probabilities, torch.tensor([0.2 / 15] * 14 + [0.8 + 0.2 / 15]))


def test_dqn_schedules_advance_within_a_batch_and_the_target_is_in_eval_mode(train):
    longer = (
        "config.fragments_per_batch=4",
        "config.epsilon_timesteps=384",
        "config.final_epsilon=0",
    )
    algorithm = train(*DQN, *longer)
    (row,) = read_metrics(algorithm.spec.run.path)
    assert row["learner"]["epsilon"] == 0.5  # The value at the start of the last fragment.
    assert not any(each.training for each in algorithm.policy.target_models.values())


def test_apex_spreads_its_epsilons_over_all_the_runners(build):
    policy, found = build("run=APEX", "config.num_env_runners=4").policy, []
    for runner in range(4):
        policy.runner, policy.now = runner, 0
        found.append(policy.epsilons(1).item())
    assert found == sorted(found, reverse=True) and found[0] > 100 * found[-1]


@given(st.integers(1, 4), st.integers(0, 99))
def test_n_step_rewards_stop_at_episode_ends(n, seed):
    rng = np.random.default_rng(seed)
    rewards, ends = rng.random((9, 2), np.float32), rng.random((9, 2)) < 0.3
    indices = np.arange(18).reshape(9, 2)
    found = transitions(
        {"obs": indices, "actions": indices, "rewards": rewards, "terminateds": ends}, n, 0.5
    )
    for t, slot in np.ndindex(9 - n, 2):
        taken = next((k + 1 for k in range(n) if ends[t + k, slot]), n)
        expected = sum(0.5**k * rewards[t + k, slot] for k in range(taken))
        assert found["rewards"][t, slot] == pytest.approx(expected)
        assert found["terminateds"][t, slot] == ends[t : t + n, slot].any()
        assert found["new_obs"][t, slot] == indices[t + n, slot]


def test_replay_size_is_estimated_from_the_wrapped_observation(experiment_from):
    def note(*more):
        return experiment_from(
            "run=DQN", "stop.timesteps_total=8e6", "config.replay_capacity=4e5", *more
        ).notes[0]

    assert "400,000 steps of two observations each: 10.1 GiB" in note()
    assert "the rules' instance" not in note()
    stacked = note("env=stacked_procgen_env")
    assert "37.6 GiB" in stacked and "the rules' instance has 16. Lower replay_capacity" in stacked


def test_apex_notes_that_it_runs_as_dqn(experiment_from):
    (note, *_) = experiment_from("run=APEX").notes
    assert "RLlib's DQN, with 2 env runners and one prioritised replay" in note


def test_in_dqn_train_batch_size_is_the_minibatch(experiment_from, tiny):
    tiny.write_text(tiny.read_text().replace("minibatch_size: 32", "train_batch_size: 48"))
    config = experiment_from("run=DQN").config
    assert (config.minibatch_size, config.rollout_fragment_length) == (48, 16)


@pytest.mark.parametrize("run", ["IMPALA", "DQN"])
def test_recurrent_models_are_rejected_by_impala_and_dqn(build, run):
    with pytest.raises(Failure, match="can train a recurrent model"):
        build(f"run={run}", "config.model.custom_model_config.lstm_size=4")


def test_a_model_of_the_other_framework_is_refused(experiment_from):
    with pytest.raises(InputError, match="'impala_cnn_tf' is not written for the framework torch"):
        experiment_from("config.framework=torch", "config.model.custom_model=impala_cnn_tf")


@pytest.mark.parametrize(
    ("style", "expected"), [("torch", 1 / 2), ("tensorflow", 1 / (1 + 1000**0.5))]
)
def test_first_adam_step_when_the_gradient_equals_epsilon(style, expected):
    weight = torch.zeros(1)
    weight.grad = torch.full((1,), 1e-5)
    Adam([weight], 1e-5, style).step()
    assert weight.item() == pytest.approx(-1e-3 * expected, rel=1e-4)


def test_the_target_network_is_updated_on_time_across_resumes(train):
    flags = (*DQN, "config.target_network_update_freq=160")
    policies = [
        train(*flags, f"stop.timesteps_total={limit}", resume=limit > 64).policy.state_dict()
        for limit in (64, 128, 192)
    ]
    first, second, third = (each["targets"][0] for each in policies)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not all(map(torch.equal, second.values(), third.values()))


@pytest.mark.parametrize("run", ["DQN", "PPO", "IMPALA"])
def test_a_limit_below_one_step_for_each_fragment_is_still_spent(train, run):
    flags = f"run={run}", "config.fragments_per_batch=16", "stop.timesteps_total=34"
    algorithm = train(*flags)
    assert algorithm.counters.steps == 32
    assert any("will make no update" in x for x in algorithm.spec.experiment.notes) == (
        run == "DQN"
    )


@pytest.mark.parametrize("run", [("run=IMPALA",), ("run=APPO",), DQN])
def test_grad_gnorm_is_the_norm_before_clipping(train, run):
    algorithm = train(*run, "config.grad_clip=1e-5", "stop.timesteps_total=64")
    assert read_metrics(algorithm.spec.run.path)[-1]["learner"]["grad_gnorm"] > 1e-3


def test_dqn_is_tested_at_the_epsilon_of_its_rollouts(build):
    policy = build(*DQN, "config.epsilon_per_env=true").policy
    policy.exploring = False
    assert policy.epsilons(2).tolist() == pytest.approx([0.02, 0.02])


def test_a_loaded_agent_s_noisy_layers_are_not_mistaken_for_a_memory(train):
    algorithm = train(*RAINBOW, "stop.timesteps_total=64")
    agent = procgen_kit.load(algorithm.spec.run.path)
    assert agent.act(agent.observation_space.sample()) in agent.action_space
