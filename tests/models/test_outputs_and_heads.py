"""A model's heads, extra outputs, own losses and options are obeyed by every torch algorithm."""

import json
import math
import re
import zipfile

import pytest
import torch
from ray.rllib.algorithms.dqn.dqn_torch_model import DQNTorchModel
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn

from evaluator.documents.errors import Failure, InputError
from procgen_kit.learning.heads import find_heads, policy_head, trunk_matrices, value_head
from procgen_kit.rllib.config import build_policy
from procgen_kit.rllib.policy import ActorCritic
from procgen_kit.runs.metrics import read_metrics

DQN = ("config.fragments_per_batch=1", "config.learning_starts=0", "config.training_intensity=1")
ALGORITHMS = {
    **dict.fromkeys(("BatchedPPO", "PrioritizedPPO", "PQN", "PPO", "IMPALA", "APPO"), ()),
    "BatchedPPG": ("config.aux_interval=2", "config.aux_epochs=1"),
    "DQN": DQN,
}
every_algorithm = pytest.mark.parametrize("run", ALGORITHMS)


def pixels(frames):
    return frames[:, ::32, ::32].flatten(1) / 255


class Net(nn.Module):
    """Has a two-layer critic, and a gate that is as narrow as a value head."""

    def __init__(self, outputs, marked=True, extras=False, masked=False, state_size=0, wide=False):
        super().__init__()
        self.trunk, self.gate = nn.Linear(12, 8), nn.Linear(8, 1)
        self.policy = nn.Linear(8, outputs)
        self.critic = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1 + wide))
        if marked:
            policy_head(self.policy), value_head(self.critic)
        self.decayed = nn.Parameter(torch.ones(()))
        self.extras, self.masked, self.state_size = extras, masked, state_size

    def forward(self, frames, state=None):
        x = self.trunk(pixels(frames))
        x = x * self.gate(x).sigmoid()
        logits = self.policy(x)
        if self.masked:
            logits = logits.masked_fill(torch.arange(logits.shape[1]) >= 4, -torch.inf)
        outputs = [logits, self.critic(x), *([] if state is None else [state + 1])]
        if self.extras:
            losses = self.decayed.square().expand(len(x))
            outputs.append(
                {
                    True: {"pixels": pixels(frames), "decay_loss": losses},
                    "misnamed": {"loss_decay": losses},
                    "detached": {"decay_loss": losses.detach()},
                    "bare": losses,
                }[self.extras]
            )
        return tuple(outputs)


class Model(ActorCritic):
    def build(self, observation_space, num_actions, **options):
        return Net(num_actions, **options)


class WithCustomLoss(Model):
    def custom_loss(self, policy_loss, loss_inputs):
        assert len(loss_inputs["actions"]) == len(self.value_function())
        self.decayed = self.network.decayed.item()
        return [each + self.network.decayed.square() for each in policy_loss]

    def metrics(self):
        return {"decayed": self.decayed, "nested": {"one": 1}, "name": "text"}


class ComparesFrames(Model):
    def custom_loss(self, policy_loss, loss_inputs):
        difference = self.extra_outputs()["pixels"] - pixels(loss_inputs["obs"])
        return [policy_loss[0] + difference.abs().mean()]


class OwnForward(Model):
    def forward(self, input_dict, state, seq_lens):
        logits, self._values = self.network(input_dict["obs"])
        return logits, state


class OwnQModel(DQNTorchModel):
    def __init__(self, *arguments, width=4, **keywords):
        super().__init__(*arguments, **keywords)
        self.width, self.hidden = width, nn.Linear(12, self.num_outputs)

    def forward(self, input_dict, state, seq_lens):
        return self.hidden(pixels(input_dict["obs"])), state


class Keywords(TorchModelV2, nn.Module):
    def __init__(self, space, actions, outputs, config, name, width=2):
        TorchModelV2.__init__(self, space, actions, outputs, config, name)
        nn.Module.__init__(self)
        self.hidden, self.last = nn.Linear(12, width), nn.Linear(width, outputs + 1)

    def forward(self, input_dict, state, seq_lens):
        self.both = self.last(self.hidden(pixels(input_dict["obs"])))
        return self.both[:, 1:], state

    def value_function(self):
        return self.both[:, 0]


class Forwarding(Keywords):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)


@pytest.fixture(autouse=True, scope="module")
def _models():
    for model in (Model, *Model.__subclasses__(), OwnQModel, Keywords, Forwarding, Net):
        ModelCatalog.register_custom_model(f"own_{model.__name__}", model)


@pytest.fixture
def tiny(tiny):
    tiny.write_text(tiny.read_text().replace("    num_epochs: 2\n", "").replace("256", "128"))
    return tiny


def setting(run, model="Model", **options):
    chosen = json.dumps({"custom_model": f"own_{model}", "custom_model_config": options})
    epochs = ["config.num_epochs=1"] if run != "DQN" else []
    return f"run={run}", *ALGORITHMS[run], *epochs, f"config.model={chosen}", "config.lr=0.01"


def last_stats(algorithm):
    return read_metrics(algorithm.spec.run.path)[-1]["learner"]


def test_under_ppg_the_value_loss_trains_the_whole_marked_head_and_nothing_else(train):
    def trained(coefficient):
        flags = (f"config.vf_loss_coeff={coefficient}", "config.grad_clip=null")
        algorithm = train(*setting("BatchedPPG"), *flags, "stop.timesteps_total=64")
        return dict(algorithm.policy.model.network.named_parameters())

    without, with_loss = trained(0), trained(1)
    changed = {name for name in without if not torch.equal(without[name], with_loss[name])}
    assert changed == {f"critic.{i}.{part}" for i in (0, 2) for part in ("weight", "bias")}


def test_a_gate_with_one_output_is_in_the_trunk_if_the_heads_are_marked():
    net = Net(15)
    names = {weight: name for name, weight in net.named_parameters()}
    found = [names[each] for each in trunk_matrices(net, 15)]
    assert found == ["trunk.weight", "gate.weight", "critic.0.weight"]


def test_a_doubtful_guess_of_the_heads_is_refused_if_it_would_change_the_loss(train, capsys):
    doubt = "may be wrong: policy [network.policy], value [network.gate, network.critic.2]"
    with pytest.raises(Failure, match=re.escape(doubt)):
        train(*setting("BatchedPPG", marked=False))
    train(*setting("BatchedPPG", marked=True))
    train(*setting("BatchedPPO", marked=False))
    assert doubt not in capsys.readouterr().out
    train(*setting("BatchedPPO", marked=False), "config.optimizer=muon")
    assert capsys.readouterr().out.count(doubt) == 1


def test_the_head_that_is_not_marked_is_guessed():
    net = Net(15, marked=False)
    value_head(net.critic)
    assert find_heads(net, 15) == ([net.policy], [net.critic])


def test_a_guess_of_two_layers_that_read_the_same_features_is_not_doubted(capsys):
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 15), nn.Linear(4, 1)])
    assert len(trunk_matrices(model, 15)) == 1
    for _ in range(2):
        features = model[0](torch.zeros(2, 4))
        model[1](features), model[2](features)
    assert not capsys.readouterr().out and not model[1]._forward_pre_hooks


@pytest.mark.parametrize("state_size", [0, 2])
def test_a_policy_receives_the_extra_outputs_in_the_order_of_the_rows(build, state_size):
    algorithm = build(*setting("BatchedPPO", extras=True, state_size=state_size))
    network = algorithm.policy.network
    steps = next(network.minibatches(network.load(algorithm.algorithm.sample()), 32, epochs=1))
    assert torch.equal(network.outputs(steps).extras["pixels"], pixels(steps["obs"]))
    assert len(network(steps)) == 2


@every_algorithm
def test_an_extra_output_named_as_a_loss_is_trained_and_logged(train, run):
    algorithm = train(*setting(run, extras=True))
    decayed = algorithm.policy.model.network.decayed.item()
    # PrioritizedPPO's importance weights average to 1 only in expectation.
    least = decayed**2 * (0.85 if "PrioritizedPPO" in run else 1)
    assert decayed < 0.99 and least < last_stats(algorithm)["model_decay_loss"] < 1.1


@pytest.mark.parametrize(("run", "gradient"), [("BatchedPPO", 2), ("APPO", 2), ("IMPALA", 2 * 32)])
def test_an_auxiliary_loss_is_reduced_as_the_algorithm_s_own_loss_is(train, run, gradient):
    algorithm = train(*setting(run, extras=True), "config.lr=0", "config.grad_clip=null")
    assert algorithm.policy.model.network.decayed.grad.item() == pytest.approx(gradient)


@every_algorithm
def test_custom_loss_and_metrics_are_called(train, capsys, run):
    algorithm = train(*setting(run, "WithCustomLoss"))
    decayed = algorithm.policy.model.network.decayed.item()
    assert decayed < last_stats(algorithm)["model_decayed"] < 1
    assert last_stats(algorithm)["model_nested_one"] == 1
    assert capsys.readouterr().out.count("metric 'name' is not logged") == 1


def test_custom_loss_sees_a_pass_on_its_own_batch_after_drac_s_augmented_pass(train):
    drac = "config.augmentation_mode=drac", "config.augmentations=[colour_jitter]"
    stats = last_stats(train(*setting("BatchedPPO", "ComparesFrames", extras=True), *drac))
    assert stats["drac_loss"] > 0 and stats["model_custom_loss"] == 0


def test_a_micro_batch_size_that_cannot_be_obeyed_is_noted(build, capsys):
    build(*setting("BatchedPPO", "WithCustomLoss"), "config.micro_batch_size=8")
    assert (
        "micro_batch_size has no effect, because the model's custom_loss" in capsys.readouterr().out
    )


@pytest.mark.parametrize("run", ["BatchedPPO", "PPO"])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("misnamed", "'loss_decay' is not trained. End its name with _loss"),
        ("detached", "decay_loss trains nothing, because it has no gradient"),
        ("bare", "Net returns more than its logits, values and state"),
    ],
)
def test_an_auxiliary_loss_that_would_train_nothing_is_refused(train, run, mistake, message):
    with pytest.raises((Failure, ValueError), match=message):  # RLlib changes an error's type.
        train(*setting(run, extras=mistake))


@pytest.mark.parametrize("run", ["BatchedPPO", "PPO"])
def test_a_model_that_replaces_actor_critic_s_forward_trains(train, run):
    assert last_stats(train(*setting(run, "OwnForward")))["total_loss"]


def test_custom_loss_is_refused_where_it_would_see_one_time_step(build):
    with pytest.raises(InputError, match="custom_loss would see only the last"):
        build(*setting("BatchedPPO", "WithCustomLoss", state_size=2))


def test_a_stored_run_whose_custom_loss_was_never_called_plays(train, cli, monkeypatch):
    with monkeypatch.context() as as_in_the_first_release:
        as_in_the_first_release.delattr(WithCustomLoss, "custom_loss")
        as_in_the_first_release.delattr(WithCustomLoss, "metrics")
        run = train(*setting("BatchedPPO", "WithCustomLoss", state_size=2)).spec.run
    assert cli("rollout", run.path, "--episodes=1", "--debug")[0] == 0


@every_algorithm
def test_actions_masked_with_minus_infinity_are_never_taken_and_cause_no_nan(train, run):
    direct = ("config.hiddens=[]", "config.dueling=false") if run == "DQN" else ()
    algorithm = train(*setting(run, masked=True), *direct, "stop.timesteps_total=192")
    stats = last_stats(algorithm)
    assert None not in stats.values() and 0 <= stats.get("entropy", 0) < 1.2 * math.log(4)
    algorithm.envs.source._step_limit = math.inf
    assert algorithm.envs.sample_fragment()["actions"].max() == 3


@pytest.mark.parametrize("run", ["BatchedPPO", "PPO", "DQN"])
@pytest.mark.parametrize("model", ["Keywords", "Forwarding"])
def test_an_option_that_a_model_rejects_does_not_cost_it_the_others(build, run, model):
    algorithm = build(*setting(run, model, width=5, spare=1, dueling=False))
    built = algorithm.policy.model
    assert built.hidden.out_features == 5 and getattr(built, "dueling", True)


def test_an_old_checkpoint_s_dqn_model_still_gets_its_options(build, registry):
    algorithm = build(*setting("DQN", "OwnQModel", width=9))
    old = build_policy(algorithm.spec.experiment, registry, algorithm.envs.env, 0, False)
    assert old.model.width == algorithm.policy.model.width == 9


def test_an_option_that_a_model_forwards_in_vain_is_refused(submission):
    submission.write(
        "models/forwarding.py",
        "from ray.rllib.models import ModelCatalog\n"
        "from ray.rllib.models.torch.fcnet import FullyConnectedNetwork\n"
        "class Forwarding(FullyConnectedNetwork):  # It does not read custom_model_config.\n"
        "    def __init__(self, *given, channels=1, **rest):\n"
        "        super().__init__(*given, **rest)\n"
        "    def forward(self, inputs, *given):\n"
        "        return super().forward({'obs_flat': inputs['obs']}, *given)\n"
        "ModelCatalog.register_custom_model('forwarding', Forwarding)\n",
    )
    status, printed = submission.run_warm("--train", "--set=config.model.custom_model=forwarding")
    assert status == 1 and "Forwarding does not take the option hidden_size" in printed, printed
    assert "option channels" not in printed


def test_an_option_that_a_model_cannot_see_is_refused(submission):
    submission.write(
        "models/plain.py",
        "from ray.rllib.models import ModelCatalog\n"
        "from ray.rllib.models.torch.torch_modelv2 import TorchModelV2\n"
        "class Plain(TorchModelV2):\n"
        "    def __init__(self, *given, channels=1): pass\n"
        "    def forward(self, *given): pass\n"
        "ModelCatalog.register_custom_model('plain', Plain)\n",
    )
    status, printed = submission.run_warm("validate", "--set=config.model.custom_model=plain")
    assert status == 2 and "tiny.yaml:10: Plain does not take the option hidden_size" in printed
    assert "option channels" not in printed


def test_a_run_whose_model_got_no_options_keeps_that_network(train, cli):
    """The first release's checkpoints lack `each_model_option`, and built this model 2 wide."""
    run = train(*setting("BatchedPPO", "Keywords")).spec.run
    options = {"width": 5, "spare": 1}
    record = json.loads((run.path / "run.json").read_text())
    record["experiment"]["config"]["model"]["custom_model_config"] = options
    (run.path / "run.json").write_text(json.dumps(record))
    with zipfile.ZipFile(path := run.checkpoints()[-1]) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = json.loads(members["index.json"])
    index["experiment"] = record["experiment"]
    index["state"]["dict"].remove(["each_model_option", True])
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"index.json": json.dumps(index)}).items():
            archive.writestr(name, content)

    assert cli("rollout", path, "--episodes=1")[0] == 0
    for limit in (192, 256):
        flags = *setting("BatchedPPO", "Keywords", **options), f"stop.timesteps_total={limit}"
        assert train(*flags, resume=True).policy.model.hidden.out_features == 2


def test_a_model_of_the_wrong_kind_or_shape_is_refused(experiment_from, train):
    with pytest.raises(InputError, match="Register a subclass of ActorCritic"):
        experiment_from(*setting("BatchedPPO", "Net"))
    with pytest.raises(Failure, match=r"'values' is \[8\] for 4 observations"):
        train(*setting("BatchedPPO", wide=True))
