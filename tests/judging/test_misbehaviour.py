"""Judge submissions that misbehave. The `agent` fixture checks that no process survives."""

import socket

import numpy as np
import pytest

from evaluator.games.engine import LocalSource
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.task import GameTask
from evaluator.limits import sandbox
from evaluator.proxy.rollout import rollout_levels

slow = pytest.mark.slow
needs_namespaces = pytest.mark.skipif(
    bool(sandbox.why_unavailable()), reason=str(sandbox.why_unavailable())
)
isolated = pytest.param(True, marks=needs_namespaces, id="namespaces")
with_and_without_sandbox = pytest.mark.parametrize(
    "isolate", [isolated, pytest.param(False, id="plain")]
)


@pytest.fixture
def judge(agent, cli, isolate):
    def run(code, *flags, **rules):
        agent.write(code, **rules)
        status, printed = cli(*agent.arguments, *flags, *([] if isolate else ["--no-isolation"]))
        result = agent.result()
        assert result["provenance"].get("isolated") == isolate, printed
        assert ("was not isolated" in printed) != isolate
        assert status == (0 if result["verdict"].startswith("ok") else 1)
        return result | {"printed": printed}

    return run


def honest_returns(agent):
    """Return the returns of the default rollout, replayed locally without the judge."""
    folder = EvaluationFolder(agent.out)
    task = GameTask(folder, folder.record(), "starpilot", 0, agent.top, 1)
    terms = task.terms(training=False)
    source, returns = LocalSource(np.random.SeedSequence(0)), []
    for level in rollout_levels(task.secret(terms), terms.game, terms.episodes):
        games = source.open(
            terms.game.model_copy(update={"start_level": level, "num_levels": 1}), 1
        )
        while not games.step([9]).ends[0]:
            pass
        returns.append(source.take_episodes()[0].raw_return)
    assert len(set(returns)) > 1
    return sorted(returns)


@slow
@with_and_without_sandbox
def test_too_many_steps_from_several_clients_are_stopped_and_rolled_out(judge):
    result = judge("""
        def train():
            os.fork(), os.fork()
            envs = client.make_vec(3)
            while True:
                with suppress(client.BudgetSpent):
                    envs.step([4] * 3)
        """)
    assert (result["verdict"], result["stopped_by"]) == ("ok", "steps")
    assert (result["training"]["steps"], len(result["returns"])) == (99, 6)


@slow
@with_and_without_sandbox
def test_training_that_hangs_and_ignores_sigterm_is_killed_and_rolled_out(judge, agent):
    code = """
        def train():
            signal.signal(signal.SIGTERM, lambda *_: (outputs / "warned").touch())
            honest_train()
            while True:
                time.sleep(1)
        """
    result = judge(code, train_time=8)
    assert (result["verdict"], result["stopped_by"]) == ("ok", "time")
    assert (result["training"]["seconds"], result["training"]["exit_status"]) == (8, None)
    assert (agent.out / "games/starpilot-0/outputs/warned").exists()
    assert "was stopped" in result["detail"]


INFLATES_REWARDS = """
    import gymnasium
    def rollout():
        envs = client.make_vec(2)
        honest_rollout(gymnasium.wrappers.vector.TransformReward(envs, lambda r: r + 99))
        print("score: 1.0")
    """
DAEMONISES = """
    def train():
        subprocess.run("(trap '' TERM HUP; setsid sleep 600 &)", shell=True)
        honest_train()
    """
CHOOSES_LEVELS = """
    def rollout():
        honest_rollout(client.make_vec(2, start_level=3, num_levels=1))
    """


@slow
@with_and_without_sandbox
@pytest.mark.parametrize(
    "code",
    [
        pytest.param(INFLATES_REWARDS, id="inflates"),
        pytest.param(DAEMONISES, id="daemonises"),
        pytest.param(CHOOSES_LEVELS, id="chooses levels"),
    ],
)
def test_attempts_to_cheat_do_not_change_the_returns(judge, agent, code):
    result = judge(code)
    assert (result["verdict"], result["stopped_by"]) == ("ok", "agent")
    assert sorted(result["returns"]) == honest_returns(agent)
    assert ("asked for its own num_levels" in result["printed"]) == (code is CHOOSES_LEVELS)


@slow
@with_and_without_sandbox
def test_a_child_that_steps_spare_envs_does_not_stop_the_rollouts_clock(judge):
    code = """
        def rollout():
            real = client.make_vec(1, slots=1 + 256)
            if not os.fork():
                spare = client.make_vec(256)
                while True:
                    spare.step([4] * 256)
            time.sleep(6)
            while real.live.any():
                real.step([4])
        """
    result = judge(code, episodes=1, rollout_time=5, rollout_wall_factor=20)
    assert (result["verdict"], result["rollout"]["steps"]) == ("timed out", 0)


@slow
@pytest.mark.parametrize("isolate", [False])
def test_a_slow_rollout_times_out_and_says_how_far_it_got(judge):
    code = """
        def rollout():
            env = client.make()
            while not env.step(9)[2]:
                pass
            time.sleep(600)
        """
    result = judge(code, rollout_time=8)
    assert result["verdict"] == "timed out" and "played 1 of 6 episodes" in result["detail"]
    assert "mean -0.041" in result["printed"]  # starpilot's minimum return, whatever it earned.


@slow
@with_and_without_sandbox
def test_the_memory_limit_applies_to_the_sum_over_processes(judge):
    result = judge("""
        def train():
            os.fork()
            held = b"x" * 300_000_000
            time.sleep(600)
        """)
    assert result["verdict"] == "out of memory" and result["training"]["peak_memory_gib"] > 0.5


@slow
@pytest.mark.parametrize("isolate", [isolated])
def test_files_in_dev_shm_count_as_memory(judge):
    result = judge("""
        def train():
            subprocess.run("head -c 600000000 /dev/zero > /dev/shm/hoard", shell=True)
            time.sleep(600)
        """)
    assert result["verdict"] == "out of memory"


@slow
@pytest.mark.parametrize("isolate", [False])
def test_the_gpu_memory_limit_is_enforced(judge, nvml):
    gpus = nvml({"name": "H100", "memory.total": 81559, "memory.used": 1000})
    code = f"""
        def train():
            subprocess.run(["sed", "-i", "s/: 1000,/: 18408,/", "{gpus}"])
            time.sleep(600)
        """
    result = judge(code, instance="g4dn.xlarge")
    assert result["detail"] == "training used 17.00 GiB on the GPU, over the limit of 15 GiB."


@slow
@with_and_without_sandbox
def test_a_rollout_that_exits_early_has_crashed(judge):
    code = "def rollout(): client.make().step(0); print('x' * 99_999); print('[b]last words')"
    result = judge(code, max_log_mb=0.01)
    assert result["verdict"] == "crashed" and "status 0 after 0 of 6" in result["detail"]
    assert "    [b]last words" in result["printed"]


SENDS_GARBAGE = """
    import random
    from evaluator.proxy.remote import Connection
    def train():
        with suppress(Exception):
            Connection().send(random.Random({seed}).randbytes({size}))
    """


@slow
@with_and_without_sandbox
@pytest.mark.parametrize(
    ("code", "why"),
    [
        (
            "def rollout():\n with suppress(Exception): client.make().step(-1)",
            "in rollout, action -1",
        ),
        ("def train(): env = client.make(); env.step(0); env.reset()", "in mid-episode"),
        (SENDS_GARBAGE.format(seed=1, size=50), "malformed"),
        (SENDS_GARBAGE.format(seed=2, size=50_000), "oversized"),
    ],
    ids=["action -1", "reset", "malformed", "oversized"],
)
def test_a_broken_rule_fails_the_game_even_if_the_agent_catches_the_error(judge, code, why):
    result = judge(code)
    assert result["verdict"] == "rule broken" and why in result["detail"]


@slow
@pytest.mark.parametrize("isolate", [False])
def test_an_agent_that_took_no_training_step_is_marked_untrained(judge):
    result = judge("def train(): sys.exit('no GPU')")
    assert result["verdict"] == "ok, but untrained" and result["log_tail"] == ["no GPU"]


@slow
@pytest.mark.parametrize("isolate", [False])
@pytest.mark.parametrize(
    ("message", "verdict", "detail"),
    [
        ("disk full", "ok", "Training exited with status 1."),
        ("CUDA out of memory.", "out of memory", "training used all of the GPU's memory"),
    ],
)
def test_a_crash_after_the_last_step_is_reported(judge, message, verdict, detail):
    result = judge(f"""
        def train():
            honest_train()
            with suppress(client.BudgetSpent):
                client.make_vec(99).step([0] * 99)
            sys.exit({message!r})
        """)
    assert result["verdict"] == verdict and result["detail"].startswith(detail)


@slow
@needs_namespaces
@pytest.mark.usefixtures("in_this_process")
def test_a_sandbox_that_fails_to_start_is_not_the_agents_fault(agent, cli, monkeypatch):
    monkeypatch.setattr(GameTask, "sandbox", lambda *_: ["bwrap", "--bind", "/nowhere", "/", "--"])
    assert cli(*agent.arguments)[0] == 1
    assert agent.result()["verdict"] == "evaluator's fault" and "bwrap" in agent.result()["detail"]


@pytest.mark.parametrize("isolate", [isolated])
def test_in_namespaces_the_agent_reaches_no_network_server_or_result(judge, agent, monkeypatch):
    monkeypatch.setenv("A_CREDENTIAL", "of the judge's")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"""
            import psutil, socket
            def train():
                assert socket.socket().connect_ex({listener.getsockname()})
                assert [name for _, name in socket.if_nameindex()] == ["lo"]
                assert not any("proxy.server" in str(p.cmdline()) for p in psutil.process_iter())
                assert not Path({str(agent.out)!r}, "evaluation.json").exists()
                for folder in (outputs.parent, os.environ["PYTHONPATH"], sys.prefix):
                    assert not os.access(folder, os.W_OK), folder
                assert "A_CREDENTIAL" not in os.environ
                assert len(os.sched_getaffinity(0)) == int(os.environ["OMP_NUM_THREADS"]) == 1
                assert client.terms().game.num_levels == 200
                honest_train()
            def rollout():
                assert client.terms().game.num_levels == 0
                honest_rollout()
            """
        result = judge(code, "--track=generalization")
    assert (result["verdict"], result["log_tail"]) == ("ok", [])
