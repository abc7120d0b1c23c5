"""BatchedPPO and RLlib's PPO, tested as real RLlib algorithms on a real game."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.policy.torch_policy import TorchPolicy
from torch.distributions import Categorical

from evaluator.documents.errors import InputError
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sampling.sampler import EnvState
from procgen_kit.training.loop import train_batch
from procgen_kit.training.run import TrainingRun

both_ppos = pytest.mark.parametrize("run", ["run=BatchedPPO", "run=PPO"])


def weights(algorithm):
    return torch.cat([w.detach().reshape(-1) for w in algorithm.policy.model.parameters()])


def reference_update(network, batch, epochs, lr):
    """A naive reference PPO that loops over the batch's rows. Returns each epoch's loss."""
    envs, rows = 4, len(batch["actions"])
    advantages = np.zeros(rows)
    for i in reversed(range(rows)):
        continues, last = not batch["terminateds"][i], i + envs >= rows
        following = batch["values_bootstrapped"][i] if last else batch["vf_preds"][i + envs]
        error = batch["rewards"][i] + 0.999 * continues * following - batch["vf_preds"][i]
        advantages[i] = error + (0 if last else 0.999 * 0.95 * continues * advantages[i + envs])
    targets, advantages = (
        advantages + batch["vf_preds"],
        (advantages - advantages.mean()) / (advantages.std() + 1e-8),
    )

    adam, totals = torch.optim.Adam(network.parameters(), lr=lr, eps=1e-5), []
    for _ in range(epochs):
        total = 0
        for i, (logits, value) in enumerate(zip(*network(torch.tensor(batch["obs"])), strict=True)):
            new = Categorical(logits=logits)
            old = Categorical(logits=torch.tensor(batch["action_dist_inputs"][i]))
            ratio = new.probs[batch["actions"][i]] / old.probs[batch["actions"][i]]
            advantage, target, old_value = map(
                float, (advantages[i], targets[i], batch["vf_preds"][i])
            )
            policy_loss = max(-advantage * ratio, -advantage * min(max(ratio, 0.8), 1.2))
            clipped = min(max(value, old_value - 0.2), old_value + 0.2)
            value_loss = 0.5 * max((value - target) ** 2, (clipped - target) ** 2)
            total += (policy_loss + 0.5 * value_loss - 0.01 * new.entropy()) / rows
        adam.zero_grad()
        total.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        adam.step()
        totals.append(total.item())
    return totals


def test_update_matches_a_reference_implementation(build):
    algorithm = build(
        *("config.rollout_fragment_length=12", "config.minibatch_size=48"),
        *("config.num_epochs=4", "config.micro_batch_size=20", "config.lr=5e-3"),
        "config.adam_epsilon_style=torch",
    )
    assert isinstance(algorithm.algorithm, Algorithm) and isinstance(algorithm.policy, TorchPolicy)
    batch = {key: value.copy() for key, value in algorithm.algorithm.sample().items()}
    rng = np.random.default_rng(0)
    # Such a short batch has no episode ends, rewards or clipped ratios, so inject some.
    batch["terminateds"], batch["rewards"] = rng.random(48) < 0.2, rng.random(48, "f")
    batch["action_dist_inputs"] += rng.normal(0, 0.2, (48, 15)).astype("f")
    network = algorithm.policy.model.network
    reference, before = copy.deepcopy(network), weights(algorithm)

    totals = reference_update(reference, batch, epochs=4, lr=5e-3)
    stats = algorithm.policy.learn_on_batch(SampleBatch(batch))["learner_stats"]

    assert stats["total_loss"] == pytest.approx(np.mean(totals), rel=1e-4)
    assert 0.1 < stats["clip_fraction"] < 0.9 and stats["grad_gnorm"] > 0.5
    expected = torch.cat([weight.detach().reshape(-1) for weight in reference.parameters()])
    assert (weights(algorithm) - expected).norm() < 0.01 * (before - expected).norm()


def test_rllib_ppo_clips_the_change_in_value_not_the_error(build):
    algorithm = build("run=PPO", "config.vf_clip_param=0.2")
    policy = algorithm.policy
    assert isinstance(policy, PPOTorchPolicy)
    inputs = EnvState(algorithm.envs.env).inputs
    frames = torch.tensor(inputs["obs"])
    logits, values = policy.act(inputs)

    def learn(old_values):
        columns = {"obs": frames, "actions": torch.zeros(4).long(), "advantages": torch.zeros(4)}
        columns |= {"action_dist_inputs": logits, "action_logp": logits.log_softmax(-1)[:, 0]}
        columns |= {"vf_preds": old_values, "value_targets": values + 10}
        policy.model.zero_grad()
        policy.loss(policy.model, policy.dist_class, SampleBatch(columns)).backward()
        head = policy.model.network.value_head
        return policy.model.tower_stats["mean_vf_loss"].item(), head.bias.grad.item()

    assert learn(values) == pytest.approx((100, -20), rel=1e-4)
    assert learn(values - 1) == pytest.approx((10.8**2, 0), abs=1e-3)


@both_ppos
def test_a_learning_rate_scheduled_to_0_stops_the_weights(build, run):
    algorithm = build(run, "config.lr_schedule=[[0, 1e-3], [128, 0]]")
    moved = []
    for _ in range(4):
        before = weights(algorithm)
        train_batch(algorithm)
        moved.append(not torch.equal(before, weights(algorithm)))
    assert moved == [True, True, False, False]
    rates = [row["learner"]["cur_lr"] for row in read_metrics(algorithm.spec.run.path)]
    assert rates == pytest.approx([1e-3, 5e-4, 0, 0])


@pytest.mark.parametrize(("now", "gamma"), [(0, 0.5), (50, 0.7), (200, 0.9)])
def test_advantages_use_the_scheduled_discount(build, now, gamma):
    algorithm = build("config.gamma_schedule=[[0, 0.5], [100, 0.9]]", "config.lambda=0")
    samples, policy = algorithm.algorithm.sample(), algorithm.policy
    samples["rewards"][:], samples["terminateds"][:] = 0, False
    samples["vf_preds"][:] = samples["values_bootstrapped"][:] = 1
    policy.now = now
    assert policy.with_advantages(samples)["advantages"].numpy() == pytest.approx(gamma - 1)
    assert policy.learn_on_batch(samples)["learner_stats"]["gamma"] == pytest.approx(gamma)


def test_a_scheduled_discount_above_1_is_refused(experiment_from):
    with pytest.raises(InputError, match=r"gamma_schedule.* less than or equal to 1"):
        experiment_from("config.gamma_schedule=[[0, 0.99], [1e6, 99.7]]")


@both_ppos
def test_schedules_can_use_seconds(train, run):
    algorithm = train(
        run, "config.schedule_by=seconds", "config.entropy_coeff_schedule=[[0, 0], [1e4, 1]]"
    )
    *_, earlier, last = read_metrics(algorithm.spec.run.path)
    now = last["learner"]["entropy_coeff"] * 1e4
    assert earlier["time_total_s"] <= now <= last["time_total_s"]


BY_BUDGET = "config.schedule_by=budget", "config.lr_schedule=[[0, 1e-3], [1, 0]]"


@both_ppos
@pytest.mark.parametrize(
    ("limit", "fractions"),
    [
        ("stop.timesteps_total=128", [0, 0.5]),
        ("stop.time_total_s=1e5", [0, 0.25, 0.5, 0.75]),
        ("stop.training_iteration=2", [0, 0.5]),
    ],
)
def test_a_schedule_by_budget_follows_the_closest_limit(train, run, limit, fractions):
    rows = read_metrics(train(run, *BY_BUDGET, limit).spec.run.path)
    assert [1 - row["learner"]["cur_lr"] / 1e-3 for row in rows] == pytest.approx(
        fractions, abs=1e-6
    )


def test_a_schedule_by_budget_follows_the_clock_when_time_will_run_out_first(build):
    spec = build(*BY_BUDGET, "stop.timesteps_total=1e9", "stop.time_total_s=1e5").spec
    # 5,000 s are allowed for start-up, and half of the rest have passed.
    algorithm = TrainingRun(replace(spec, started=spec.started - 52_500))
    assert train_batch(algorithm)["learner"]["cur_lr"] == pytest.approx(5e-4, rel=0.01)
    algorithm.close()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("stop.timesteps_total=null", "the run has no limit"),
        ("config.entropy_coeff_schedule=[[0, 1], [8e6, 0]]", "has the time 8,000,000"),
    ],
)
def test_a_schedule_by_budget_needs_a_limit_and_fractions(experiment_from, mistake, message):
    with pytest.raises(InputError, match=message):
        experiment_from(*BY_BUDGET, mistake)


def test_a_schedule_in_steps_that_looks_like_fractions_is_refused(experiment_from):
    with pytest.raises(InputError, match="set `schedule_by: budget`"):
        experiment_from("config.lr_schedule=[[0, 1], [1, 0]]")
    for end in (0, 100):
        assert experiment_from(f"config.lr_schedule=[[{end}, 1]]").notes == ()


@both_ppos
def test_the_same_seed_gives_the_same_run(train, run):
    first, again, other = (train(run, f"config.seed={seed}") for seed in (1, 1, 2))
    assert torch.equal(weights(first), weights(again))
    assert not torch.equal(weights(first), weights(other))


@both_ppos
def test_metrics_have_their_usual_names_in_json_and_tensorboard(train, run):
    window = "config.metrics_num_episodes_for_smoothing=1"
    run_folder = train(run, window, "stop.timesteps_total=1280", "config.lr=5e-3").spec.run.path
    rows = read_metrics(run_folder)
    assert [row["timesteps_total"] for row in rows] == list(range(64, 1281, 64))
    last = rows[-1]
    assert last["episodes_total"] > 0
    assert last["score"] == pytest.approx((last["episode_reward_mean"] - 2.5) / 61.5)
    names = ("kl", "entropy", "clip_fraction", "vf_explained_var", "grad_gnorm", "cur_lr")
    assert all(isinstance(last["learner"][name], float) for name in names)
    assert last["learner"]["kl"] > 0
    (events,) = run_folder.glob("events.out.tfevents.*")
    assert events.read_bytes().count(b"learner/clip_fraction") == 20
