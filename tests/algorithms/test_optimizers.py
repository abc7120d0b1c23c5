"""Muon and SOAP, which update the trunk's matrices."""

import pytest
import torch

from algorithms.optimizers import soap
from algorithms.optimizers.muon import Muon, group_by_shape
from evaluator.documents.errors import InputError
from procgen_kit.training.loop import train_batch

PPG = ("run=BatchedPPG", "config.aux_interval=2", "config.aux_epochs=1")


def test_muon_on_a_convolution_matches_torch_muon_on_the_flattened_weight():
    torch.manual_seed(0)
    ours = torch.zeros(8, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    theirs = torch.zeros(8, 36)
    muon = Muon([ours], lr_scale=2, momentum=0.9)
    muon.param_groups[0]["lr"] = 0.5
    reference = torch.optim.Muon([theirs], 1, 0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = torch.randn(ours.shape)
        theirs.grad = ours.grad.flatten(1).clone()
        muon.step()
        reference.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * theirs.norm()  # PyTorch's Muon uses bf16.


def test_muon_in_stacks_equals_muon_on_each_matrix_alone():
    torch.manual_seed(0)
    shapes = [(8, 4, 3, 3), (8, 8, 3, 3), (20, 8), (8, 8), (16, 2, 1, 1), (8, 9000), (1, 5)]
    stacked, alone = ([torch.zeros(shape) for shape in shapes] for _ in range(2))
    stacked[1] = stacked[1].contiguous(memory_format=torch.channels_last)
    assert sorted(map(len, group_by_shape(stacked))) == [1, 1, 1, 4]
    optimizers = [Muon(weights, 2, 0.9) for weights in (stacked, *([each] for each in alone))]
    for _ in range(3):
        for first, second in zip(stacked, alone, strict=True):
            first.grad = second.grad = torch.randn(first.shape)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.01
            optimizer.step()
    torch.testing.assert_close(stacked, alone)


def test_soap_s_refined_basis_diagonalises_the_covariance_as_its_eigenvectors_do():
    torch.manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(24, 24)).Q
    eigenvalues, basis = torch.logspace(0, -4, 24), torch.eye(24)
    covariance = rotation * eigenvalues @ rotation.T
    for _ in range(4):  # As often as it is refined by the end of the warm-up.
        basis = soap.refined_eigenvectors(covariance, basis)
    torch.testing.assert_close(basis.T @ basis, torch.eye(24))
    torch.testing.assert_close((basis.T @ covariance @ basis).diag(), eigenvalues, rtol=0.1, atol=0)


def test_an_optimizer_with_state_of_its_own_loads(build):
    policy = build().policy
    policy.model_optimizer.parts[0].state["calls"] = torch.tensor(3)
    policy.load_state_dict(policy.state_dict())
    assert policy.model_optimizer.parts[0].state["calls"] == 3


def soap_on(weight, lr, weight_decay=0):
    optimizer = soap.Soap([weight], 1, momentum=0.9, weight_decay=weight_decay)
    optimizer.param_groups[0]["lr"] = lr
    return optimizer


def test_soap_with_no_side_rotated_is_adamw_with_a_warm_up(monkeypatch):
    monkeypatch.setattr(soap, "_MAX_ROTATED_SIZE", 0)
    torch.manual_seed(0)
    ours = torch.zeros(8, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    theirs = torch.zeros(8, 4, 3, 3)
    optimizer, adam = (
        soap_on(ours, 0.1, weight_decay=0.2),
        torch.optim.AdamW([theirs], betas=(0.9, 0.99), weight_decay=0.2),
    )
    for step in range(1, 40):
        ours.grad = theirs.grad = torch.randn(ours.shape)
        adam.param_groups[0]["lr"] = 0.1 * min(1, step / 32)
        optimizer.step()
        adam.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("largest_side", [16, 4])
def test_soap_fits_correlated_inputs_far_better_than_adam(monkeypatch, largest_side):
    def final_error(make_optimizer):
        torch.manual_seed(0)
        mixing = torch.logspace(0, -2, 16).diag() @ torch.linalg.qr(torch.randn(16, 16)).Q
        weight, wanted = torch.zeros(4, 16, requires_grad=True), torch.randn(4, 16)
        optimizer = make_optimizer(weight)
        for _ in range(1000):
            weight.grad = None
            (torch.randn(64, 16) @ mixing @ (weight - wanted).T).square().mean().backward()
            optimizer.step()
        return (weight - wanted).norm()

    monkeypatch.setattr(soap, "_MAX_ROTATED_SIZE", largest_side)
    ours = final_error(lambda weight: soap_on(weight, 0.03))
    adams = final_error(lambda weight: torch.optim.Adam([weight], 0.03, (0.9, 0.99)))
    assert (ours < adams / 5) == (largest_side == 16)  # The gain needs the inputs' side rotated.


@pytest.mark.parametrize("value", [0, torch.nan])
def test_soap_passes_on_a_zero_or_nan_gradient_without_an_error(value):
    weight = torch.zeros(3, 5)
    optimizer, weight.grad = soap_on(weight, 1), torch.full((3, 5), float(value))
    for _ in range(3):
        optimizer.step()
    torch.testing.assert_close(weight, weight.grad, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(("run", "name"), [((), "muon"), (PPG, "muon"), ((), "soap")])
def test_it_updates_the_trunk_matrices_and_resumes_with_its_state(train, build, run, name):
    policy = train(*run, f"config.optimizer={name}").policy
    adam, trunk = (each.param_groups[0]["params"] for each in policy.model_optimizer.parts)
    names = {w: key.removeprefix("network.") for key, w in policy.model.named_parameters()}
    assert type(policy.model_optimizer.parts[1]).__name__.lower() == name
    assert [names[w] for w in adam if w.dim() > 1] == ["policy_head.weight", "value_head.weight"]
    assert len(adam) + len(trunk) == len(names) and all(w.dim() > 1 for w in trunk)

    resumed = build("stop.timesteps_total=512", resume=True)
    torch.testing.assert_close(resumed.policy.state_dict(), policy.state_dict())
    train_batch(resumed)
    with pytest.raises(InputError, match="--resume cannot apply"):
        build("config.optimizer=adam", resume=True)


@pytest.mark.parametrize(("name", "noted"), [("adam", True), ("soap", True), ("muon", False)])
def test_a_key_of_another_optimizer_gets_a_note(experiment_from, name, noted):
    notes = experiment_from(f"config.optimizer={name}", "config.muon_lr_scale=3").notes
    assert any("muon_lr_scale has no effect" in note for note in notes) == noted
