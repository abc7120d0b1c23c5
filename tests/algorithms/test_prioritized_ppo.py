"""PPO on a prioritised sample of each batch, and the CPU recipe that uses it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from algorithms.prioritized_ppo import inclusion_probabilities, systematic_sample
from procgen_kit.experiment.file import read_experiment
from procgen_kit.training.loop import train_batch

RUN = "run=PrioritizedPPO"


def first_batch(run):
    """Return the first batch with its advantages, without learning from it."""
    batches = []
    run.policy.improve = lambda batch: batches.append(batch) or {}
    train_batch(run)
    return batches[0]


def test_probabilities_follow_the_priorities_up_to_one():
    found = inclusion_probabilities(torch.tensor([1.0, 100, 2, 1]), count=2)
    torch.testing.assert_close(found, torch.tensor([0.25, 1, 0.5, 0.25]))


@given(st.lists(st.floats(0.1, 50), min_size=1, max_size=40), st.data())
def test_a_sample_has_the_requested_number_of_distinct_rows(priorities, data):
    torch.manual_seed(0)
    count = data.draw(st.integers(1, len(priorities)))
    chances = inclusion_probabilities(torch.tensor(priorities), count)
    assert chances.sum().item() == pytest.approx(count, rel=1e-5)
    assert len(systematic_sample(chances, count).unique()) == count


def test_each_row_is_drawn_as_often_as_its_probability_says():
    torch.manual_seed(0)
    chances = torch.tensor([0.1, 1, 0.6, 0.3])
    drawn = torch.cat([systematic_sample(chances, 2) for _ in range(2000)])
    torch.testing.assert_close(drawn.bincount() / 2000, chances, atol=0.03, rtol=0)


def test_the_weighted_sample_has_the_whole_batchs_mean_loss(build):
    run = build(RUN, "config.standardize_advantages=false", "config.num_epochs=150")
    policy, batch = run.policy, first_batch(run)
    batch["advantages"] = torch.linspace(0, 2, 64) ** 4
    minibatches = list(policy.minibatches(batch))
    assert [len(each["actions"]) for each in minibatches] == [32] * 150

    policy.entropy_coeff = 0
    backward = policy.network.backward
    losses = torch.stack([backward(policy.losses, each)["policy_loss"] for each in minibatches])
    mean = batch["advantages"].mean().item()
    assert torch.cat([each["advantages"] for each in minibatches]).mean() > 1.4 * mean
    assert -losses.mean().item() == pytest.approx(mean, rel=0.02)


def test_with_the_whole_batch_in_one_minibatch_it_is_plain_ppo(train):
    whole = "config.minibatch_size=64"
    plain = train(whole).policy.model
    settings = "config.sample_fraction=1", "config.advantage_std_decay=0"
    ours = train(RUN, whole, *settings).policy.model
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


def test_a_batch_of_small_advantages_is_not_scaled_up_even_after_a_resume(train, build):
    train(RUN)
    run = build(RUN, "stop.timesteps_total=512", resume=True)
    batch = first_batch(run)
    batch["advantages"] *= 1e-3
    assert next(run.policy.minibatches(batch))["advantages"].std() < 0.1


def test_a_recurrent_model_needs_the_whole_batch(train, build):
    lstm = "config.model.custom_model_config.lstm_size=8"
    assert train(RUN, lstm, "config.sample_fraction=1").counters.steps == 256
    with pytest.raises(ValueError, match="Set sample_fraction: 1"):
        build(RUN, lstm)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "rewards_dying"), [("quick", True), ("cpu", False)])
def test_before_any_reward_in_bossfight_dying_has_no_advantage(
    build, tiny, root, recipe, rewards_dying
):
    """A random value head starts below 0 with this seed, and an episode's end is valued at 0."""
    tiny.write_text((root / f"experiments/{recipe}.yaml").read_text())
    assert read_experiment(tiny).name == recipe
    game = "config.env_config.env_name=bossfight", "config.seed=2"
    size = "config.num_envs_per_env_runner=8", "config.rollout_fragment_length=128"
    batch = first_batch(build(*game, *size))
    deaths, advantages = batch["terminateds"], batch["advantages"]
    assert deaths.sum() > 3 and not batch["rewards"].any()
    if rewards_dying:
        assert advantages[deaths].min() > advantages.mean() + 2 * advantages.std()
    else:
        assert not advantages.any()
