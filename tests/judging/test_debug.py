"""`debug` runs an agent against a local env server, in the foreground."""

import subprocess
import sys

import pytest

slow = pytest.mark.slow


def test_a_folder_is_trained_and_rolled_out(cli, root, tmp_path):
    flags = ["--game=BigFish", "--steps=64", f"--out={tmp_path}"]
    status, printed = cli("debug", root / "examples/bandit", *flags)
    assert status == 0 and (tmp_path / "rewards.npy").exists(), printed
    assert "Training on bigfish: 64 steps" in printed and "Episodes finished: 2." in printed


@slow
def test_a_script_stops_at_a_breakpoint_and_its_mistake_is_named(agent, root):
    agent.write("""
        def rollout():
            envs = client.make_vec(1, slots=4)
            breakpoint()
            while envs.live.any():
                envs.step([4])
        """)
    command = [sys.executable, "-m", "procgen_kit", "debug", "--rollout", f"--out={agent.out}"]
    command += ["--", agent.path / "agent.py", "rollout"]
    typed = "p 6 * 7 * envs.num_envs\nc\n"
    done = subprocess.run(command, cwd=root, input=typed, capture_output=True, text=True)
    assert "(Pdb) 42" in done.stdout and done.returncode == 1
    assert "played 1 of 2 episodes" in done.stderr and "slots=4 but opened 1" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["docs"], "name a folder that has a run.sh"),
        (["--game=mase", "true"], "Did you mean 'maze'?"),
        (["no-such-program"], "no-such-program: No such file or directory"),
    ],
)
def test_bad_arguments_are_refused(cli, tmp_path, arguments, message):
    status, printed = cli("debug", f"--out={tmp_path}", *arguments)
    assert status == 2 and message in printed


@slow
def test_the_smoke_preset_warns_of_slots_that_were_never_opened(agent, cli):
    agent.write("def rollout(): honest_rollout(client.make_vec(2, slots=8))", episodes=2)
    assert "starpilot, ok: The rollout declared slots=8 but opened 2" in cli(*agent.arguments)[1]


@slow
def test_the_stable_baselines3_example_runs_locally_and_under_the_judge(cli, root, tmp_path):
    example, flags = root / "examples/sb3", ["--preset=smoke", "--steps=256"]
    status, printed = cli("debug", example, *flags, f"--out={tmp_path / 'debug'}")
    assert status == 0 and "approx_kl" in printed and "Rollout on starpilot" in printed, printed
    status, printed = cli(
        "evaluate", example, *flags, "--games=starpilot", f"--out={tmp_path / 'e'}"
    )
    assert status == 0 and "starpilot: ok\n" in printed, printed
