"""Phasic Policy Gradient."""

import pytest
import torch

from algorithms.optimizers.muon import orthogonalised
from procgen_kit.runs.metrics import read_metrics

PPG = ("run=BatchedPPG", "config.aux_interval=2", "config.aux_minibatch_size=32")


def learner_stats(algorithm):
    return [row["learner"] for row in read_metrics(algorithm.spec.run.path)]


def test_the_auxiliary_phase_comes_on_time_after_resumes(train):
    flags = *PPG, "config.aux_interval=3"
    for steps in (64, 128, 192, 256):
        run = train(*flags, f"stop.timesteps_total={steps}", resume=steps > 64)
        assert len(list(run.spec.run.replay_folder.iterdir())) == steps // 64 % 3
    assert [row.get("aux_batches") for row in learner_stats(run)] == [None, None, 3, None]


def test_a_full_replay_starts_the_auxiliary_phase_early(train):
    rows = learner_stats(train(*PPG, "config.aux_interval=9", "config.replay_gib=0.002"))
    assert [row.get("aux_batches") for row in rows] == [None, 2, None, 2]
    assert max(row["replay_gib"] for row in rows) < 0.002


def test_the_auxiliary_phase_fits_the_value_and_the_kl_penalty_preserves_the_policy(train):
    def phase(weight):
        overrides = ("config.aux_lr=3e-3", f"config.aux_kl_coeff={weight}", "config.lr=3e-2")
        return learner_stats(
            train(*PPG, *overrides, "config.wrappers=[time_bonus]", "stop.timesteps_total=128")
        )[1]

    penalised, unpenalised = phase(10), phase(0)
    assert penalised["aux_vf_loss_after"] < 0.8 * penalised["aux_vf_loss_before"]
    assert penalised["aux_kl"] < min(0.01, unpenalised["aux_kl"] / 2)


@pytest.mark.parametrize("detached", [True, False])
def test_in_the_policy_phase_the_value_loss_trains_only_the_value_head(train, detached):
    def trunk(weight):
        overrides = (
            f"config.vf_loss_coeff={weight}",
            "config.grad_clip=null",
            "stop.timesteps_total=64",
        )
        algorithm = train(*PPG, *overrides, f"config.detach_value_head={detached}")
        return algorithm.policy.model.network.hidden.weight

    assert torch.equal(trunk(0), trunk(1)) == detached


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalising_keeps_singular_vectors_and_brings_singular_values_near_1(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    found = left.T @ orthogonalised(left * torch.logspace(0, -1.5, 8) @ right) @ right.T
    assert torch.allclose(found, found.diag().diag(), atol=1e-3)
    assert found.diag().min() > 0.65 and found.diag().max() < 1.25
