"""What `validate` and `--restore` find out before a run begins."""

import pytest
from ray.tune.registry import register_trainable

from algorithms.batched_ppo import BatchedPPO
from algorithms.replay.__init__ import ReplayBuffer
from evaluator.documents.errors import InputError
from procgen_kit.learning.network import averaged
from procgen_kit.plugins import attributes
from procgen_kit.plugins.catalogue import register_callbacks
from procgen_kit.rllib.policy import BatchedPolicy
from procgen_kit.runs.callbacks import Callbacks

MORE = "stop.timesteps_total=512"


class NeedsWholeBatch(Callbacks):
    def on_batch(self, batch):
        return {"last": batch["rewards"][63]}


class Breaks(Callbacks):
    def on_batch(self, batch):
        return {"last": batch["reward"]}


class CannotLoad(Callbacks):
    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize(
    ("callbacks", "problem"), [(NeedsWholeBatch, ""), (Breaks, "'reward'"), (CannotLoad, "'count'")]
)
def test_validate_trains_and_resumes(cli, tiny, callbacks, problem):
    register_callbacks("tried", callbacks)
    status, printed = cli("validate", tiny, "--set=config.callbacks=tried")
    if problem:
        assert status == 2 and f"cannot train. KeyError: {problem}" in printed, printed
    else:
        assert (status, printed.startswith("Valid.")) == (0, True), printed


class KeepsFrames(Callbacks):
    def on_batch(self, batch):
        self.frames = batch["obs"]


def test_validate_sees_that_an_attribute_is_too_large_at_the_real_batch_size(
    cli, tiny, monkeypatch
):
    monkeypatch.setattr(attributes, "MAX_BYTES", 500_000)  # Between a tiny batch and a real one.
    register_callbacks("tried", KeepsFrames)
    status, printed = cli("validate", tiny, "--set=config.callbacks=tried")
    assert status == 2 and "KeepsFrames.frames holds 1 MB" in printed, printed


class WarmsUp(BatchedPolicy):
    def setup(self):
        self.replay = ReplayBuffer(self, 1000)

    def learn_on_batch(self, samples):
        self.replay.add(self.network.load(samples))
        return samples["reward"] if len(self.replay) > 200 else averaged([])


def test_validate_goes_on_until_a_replay_buffer_s_first_update(cli, tiny):
    register_trainable("WarmsUp", type("WarmsUp", (BatchedPPO,), {"Policy": WarmsUp}))
    status, printed = cli("validate", tiny, "--set=run=WarmsUp")
    assert status == 2 and "cannot train. KeyError: 'reward'" in printed, printed


def test_restore_stays_on_the_checkpoint_s_game(train, build, tmp_path):
    run = train("config.env_config.env_name=maze", "config.env_config.num_levels=5").spec.run
    game = build(MORE, restore=run.path).spec.experiment.config.env_config
    assert (game.env_name, game.num_levels) == ("maze", 0)
    moved = build(MORE, "config.env_config.env_name=heist", restore=run.path)
    assert moved.spec.experiment.config.env_config.env_name == "heist"
    lone_file = run.checkpoints()[-1].rename(tmp_path / "copied.npz")
    with pytest.raises(InputError, match=r"on starpilot, but .* --set config.*env_name=maze"):
        build(MORE, restore=lone_file)


def test_a_run_begun_with_a_random_value_head_resumes_under_the_new_default(train, build, tiny):
    run = train().spec.run
    tiny.write_text(tiny.read_text().replace(", zero_value_head: false", ""))
    for how in ({"resume": True}, {"restore": run.path}, {"fine_tune": run.path}):
        spec = build(MORE, **how).spec
        assert len(spec.changes) <= 1
        assert spec.experiment.config.model.custom_model_config["zero_value_head"] is False
    assert not build().policy.model.network.value_head.weight.any()
