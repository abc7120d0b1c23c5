"""`procgen_kit.load`, `procgen_kit.train` and fine-tuning."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import procgen_kit
from evaluator.documents.errors import InputError
from procgen_kit import Failure
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.training.loop import train_batch

LEAPER = "config.env_config.env_name=leaper"
SHORT = "stop.timesteps_total=64"


def test_the_agent_computes_what_training_computed(build, root):
    wrappers = "config.wrappers=[reduce_actions, frame_difference]"
    train_batch(algorithm := build(LEAPER, wrappers))
    batch = algorithm.algorithm.sample()
    agent = procgen_kit.load(str(algorithm.spec.run.path), submission=root)
    observations = batch["obs"]
    expected = torch.from_numpy(batch["action_dist_inputs"]).softmax(-1).numpy()
    assert agent.probabilities(observations) == pytest.approx(expected, abs=1e-6)
    assert agent.values(observations) == pytest.approx(batch["vf_preds"], abs=1e-5)
    logits, *_ = agent.module(torch.from_numpy(observations))
    assert logits.detach().numpy() == pytest.approx(batch["action_dist_inputs"], abs=1e-5)
    assert (agent.act(observations, temperature=0) == expected.argmax(1)).all()
    assert len(set(agent.act(observations))) > 5 and agent.act(observations[0]).shape == ()
    assert (agent.steps, agent.games, agent.action_space.n) == (64, ("leaper",), 13)
    with pytest.raises(Failure, match="write temperature="):
        agent.act(observations, 0)
    for wrong in (observations[..., :3], observations / 255, {"frames": observations}):
        with pytest.raises(Failure, match=r"agent.make_env\(\)"):
            agent.act(wrong)


def test_saliency_follows_the_pixels_that_the_network_reads(train):
    agent = procgen_kit.load(train(SHORT).spec.run.path)
    observations, _ = agent.make_env(2, seed=0).reset()
    left_half = (torch.arange(64) < 32)[:, None]
    agent.module.register_forward_pre_hook(lambda _, inputs: inputs[0] * left_half)
    maps = agent.saliency(observations)
    assert maps.shape == (2, 64, 64) and (maps.max((1, 2)) == 1).all() and not maps[..., 32:].any()
    drawn = agent.draw_saliency(observations[0], maps[0]).astype(int)
    redness = drawn[:, 64:, 0] - drawn[:, 64:, 2]
    assert (drawn[:, :64] == observations[0]).all()
    assert redness[:, :32].max() == 255 and not redness[:, 40:].any()


def test_a_recurrent_agent_keeps_its_memory_between_calls(train):
    memory = "config.model.custom_model_config={channels: [4], lstm_size: 8, previous_action: true}"
    algorithm = train(LEAPER, memory, SHORT)
    agent, policy = procgen_kit.load(algorithm.spec.run.path), algorithm.policy
    envs = agent.make_env(2, seed=0)
    observations, starts = envs.reset()[0], np.ones(2, bool)
    inputs = {"prev_actions": np.zeros(2, int)}
    for method in (agent.act, agent.values):
        with pytest.raises(Failure, match="needs episode_starts"):
            method(observations)
    for step in range(4):
        _, values, state = policy.act(inputs | {"obs": observations, "episode_starts": starts})
        assert agent.values(observations, starts) == pytest.approx(values.numpy(), abs=1e-6)
        assert agent.saliency(observations, starts).any()
        actions = agent.act(observations, starts)
        observations, starts = envs.step(actions)[0], np.array([step == 1, False])
        inputs = {"prev_actions": actions * ~starts, "state": state.numpy()}


def test_an_agent_that_reads_its_previous_action_needs_episode_starts(train):
    algorithm = train("config.model.custom_model_config.previous_action=true", SHORT)
    agent = procgen_kit.load(algorithm.spec.run.path)
    with pytest.raises(Failure, match="needs episode_starts"):
        agent.act(agent.observation_space.sample())


def test_the_agent_s_env_has_its_wrappers_with_their_state(train):
    algorithm = train(LEAPER, "config.wrappers=[gymnasium.wrappers.NormalizeObservation]", SHORT)
    agent = procgen_kit.load(algorithm.spec.run.path)
    envs = agent.make_env(2, seed=3, render_mode="rgb_array")
    observations, info = envs.reset()
    assert observations in envs.observation_space and np.abs(observations).max() > 1
    assert envs.render()[1].shape == (512, 512, 3)
    envs.step([0, 0])
    assert (envs.reset(seed=3)[0] == observations).all()
    assert (envs.reset()[1]["level_seed"] != info["level_seed"]).all()

    _, info = envs.reset(options={"level_seed": [5, 6]})
    steps = 0
    while "episode" not in info:
        _, _, ends, _, info = envs.step([5, 5])
        steps += 1
    assert info["level_seed"].tolist() == [5, 6] and (info["_episode"] == ends).all()
    assert (info["episode"]["l"] == steps * ends).all()

    assert agent.make_env(3, env_name=["maze", "heist"]).games == ("maze", "maze", "heist")
    with pytest.raises(Failure, match="Did you mean 'num_levels'"):
        agent.make_env(num_level=1)


@pytest.mark.parametrize("run", ["run=BatchedPPO", "run=PPO"])
def test_fine_tuning_takes_the_weights_and_nothing_else(train, build, run):
    schedule = "config.lr_schedule=[[0, 1e-3], [256, 0]]"
    source = train(schedule)
    tuned = build(
        schedule, LEAPER, run, "config.normalize_rewards=true", fine_tune=source.spec.run.path
    )
    before, after = source.state.state_dict(0), tuned.state.state_dict(0)
    torch.testing.assert_close(after["policy"]["model"], before["policy"]["model"])
    assert after["policy"]["optimizers"] == [{}] and after["tally"]["steps"] == 0
    assert after["wrappers"]["NormalizeRewards"][0]["count"] < 1

    restarted = build(resume=True)  # It has no checkpoint of its own yet.
    torch.testing.assert_close(restarted.policy.model.state_dict(), before["policy"]["model"])
    row = train_batch(restarted)
    assert (row["timesteps_total"], row["learner"]["cur_lr"]) == (64, 1e-3)


def test_fine_tuning_copies_the_weights_to_a_target_network(train, build, root, tiny):
    tiny.write_text(tiny.read_text().replace("BatchedPPO", "DQN").replace("num_epochs: 2", "lr: 1"))
    source = train(SHORT)
    state = build("config.seed=2", fine_tune=source.spec.run.path).policy.state_dict()
    torch.testing.assert_close(state["targets"][0], source.policy.state_dict()["model"])


def test_fine_tuning_may_add_and_drop_auxiliary_heads(train, build, capsys):
    source = train(SHORT, "config.inverse_dynamics_coeff=0.1")
    tuned = build("config.outcome_prediction_coeff=0.1", fine_tune=source.spec.run.path)
    before, after = (each.policy.model.network.state_dict() for each in (source, tuned))
    torch.testing.assert_close(after, before)
    printed = capsys.readouterr().out
    assert "no weights for outcome" in printed and "use the checkpoint's inverse" in printed
    with pytest.raises(InputError, match="--fine-tune needs the same"):
        build("config.wrappers=[frame_difference]", fine_tune=source.spec.run.path)


def test_fine_tuning_another_model_is_refused(train, build):
    path = train(SHORT).spec.run.path
    with pytest.raises(InputError, match="hidden_size was 16 and is now 8, which --fine-tune"):
        build("config.model.custom_model_config.hidden_size=8", fine_tune=path)


def test_training_from_python_refuses_a_sweep_and_a_list_of_overrides(root):
    with pytest.raises(Failure, match="this is a sweep"):
        procgen_kit.train("experiments/sweeps/grid.yaml", submission=root)
    with pytest.raises(Failure, match="should be a dict"):
        procgen_kit.train(overrides=["config.lr=1"], submission=root)


@pytest.mark.slow
def test_training_from_python_raises_the_command_s_message(tiny):
    with pytest.raises(Failure, match=r"no game named 'mase'. Did you mean 'maze'"):
        procgen_kit.train(tiny, {"config.env_config.env_name": "mase"})


@pytest.mark.slow
def test_the_notebook_runs_in_a_real_kernel(submission, root):
    (submission.path / "examples").mkdir()
    notebook = submission.path / "examples/agents.ipynb"
    text = (root / "examples/agents.ipynb").read_text()
    notebook.write_text(text.replace("STEPS = 100_000", "STEPS = 2048").replace("= 16", "= 2"))
    command = [sys.executable, "-m", "jupyter", "execute", "--inplace", notebook]
    done = subprocess.run(command, env=submission.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    outputs = [
        o for cell in json.loads(notebook.read_text())["cells"] for o in cell.get("outputs", ())
    ]
    assert not any("\x1b[" in "".join(each.get("text", "")) for each in outputs)
    assert any("image/png" in each.get("data", ()) for each in outputs)

    (first,), (second,) = (
        list(submission.path.glob(f"outputs/cpu/{g}-*")) for g in ("starpilot", "bossfight")
    )
    assert [row["timesteps_total"] for row in read_metrics(second)] == [2048]
    weights = json.loads((second / "run.json").read_text())["weights_from"]
    assert Checkpoint.open(first / "checkpoints/step-000002048.npz").path.samefile(weights)
