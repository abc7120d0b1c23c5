"""PPO on a prioritised sample of each batch, and the CPU recipe that uses it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from algorithms.prioritized_ppo import inclusion_probabilities, systematic_sample
from procgen_kit.training.loop import train_batch

RUN = "run=PrioritizedPPO"


def first_batch(run):
    """Return the first batch with its advantages, without learning from it."""
    batches = []
    run.policy.update = lambda batch: batches.append(batch) or {}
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


def test_a_recurrent_model_learns_from_a_weighted_sample_of_whole_sequences(build):
    lstm = "config.model.custom_model_config.lstm_size=8", "config.model.max_seq_len=4"
    run = build(RUN, *lstm, "config.standardize_advantages=false", "config.num_epochs=200")
    batch = first_batch(run) | {"row": torch.arange(64)}
    batch["advantages"] = torch.linspace(0, 2, 64) ** 4
    minibatches = list(run.policy.minibatches(batch))
    for steps in minibatches:
        rows = steps["row"].reshape(8, steps["sequence_length"])
        assert (rows.diff() == 4).all() and (rows[:, 0] % 16 < 4).all()  # There are four envs.
    steps = {
        key: torch.cat([x[key] for x in minibatches]) for key in ("advantages", "loss_weights")
    }
    mean = batch["advantages"].mean().item()
    assert steps["advantages"].mean() > 1.3 * mean
    assert (steps["advantages"] * steps["loss_weights"]).mean() == pytest.approx(mean, rel=0.02)
    # Sequences start from their stored states, so the network repeats what it did in sampling.
    logits, _ = run.policy.network.evaluate(minibatches[0])
    torch.testing.assert_close(logits, minibatches[0]["action_dist_inputs"])


@pytest.mark.parametrize("applies_weights", [False, True])
def test_a_custom_loss_has_the_whole_batchs_mean(build, applies_weights):
    run = build(RUN, "config.standardize_advantages=false", "config.num_epochs=150")

    def custom_loss(self, policy_loss, batch):
        assert torch.allclose(self.value_function(), batch["vf_preds"], atol=1e-4)
        weights = batch["loss_weights"] if applies_weights else 1
        return [policy_loss[0] + (batch["advantages"] * weights).mean()]

    policy, batch = run.policy, first_batch(run)
    policy.model.__class__ = type("WithLoss", (type(policy.model),), {"custom_loss": custom_loss})
    batch["advantages"] = torch.linspace(0, 2, 64) ** 4
    stats = [policy.network.backward(policy.losses, each) for each in policy.minibatches(batch)]
    mean = torch.stack([each["model_custom_loss"] for each in stats]).mean().item()
    assert mean == pytest.approx(batch["advantages"].mean().item(), rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("rewards_dying", [True, False])
def test_before_any_reward_in_bossfight_dying_has_no_advantage(build, tiny, root, rewards_dying):
    """A random value head starts below 0 with this seed, and an episode's end is valued at 0."""
    tiny.write_text((root / "experiments/cpu.yaml").read_text())
    head = ["config.model.custom_model_config.zero_value_head=false"] if rewards_dying else []
    game = "config.env_config.env_name=bossfight", "config.seed=8"
    size = "config.num_envs_per_env_runner=8", "config.rollout_fragment_length=128"
    batch = first_batch(build(*game, *size, *head))
    deaths, advantages = batch["terminateds"], batch["advantages"]
    assert deaths.sum() > 3 and not batch["rewards"].any()
    if rewards_dying:
        assert advantages[deaths].min() > advantages.mean() + 2 * advantages.std()
    else:
        assert not advantages.any()
