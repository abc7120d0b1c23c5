"""A Ray cluster of two nodes on this machine, of which one is killed."""

import json

import pytest

from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sweeps.record import Sweep

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("nodes", [{"PROCGEN_KIT_ENGINE": "/dev/null/none"}], indirect=True)
def test_a_sweep_s_results_all_arrive_once_on_nodes_with_no_engine_of_their_own(
    submission, nodes, wait_for
):
    code = (submission.path / "envs/procgen_env_wrapper.py").read_text()
    submission.write("envs/new.py", code.replace('"procgen_env_wrapper"', '"new"'))
    flags = (
        "--games=starpilot,bigfish",
        "--set=env=new",
        "--set=stop.timesteps_total=2048",
        "--out=sweep",
    )
    sweep = submission.start("sweep", *flags, f"--ray-address={nodes.address}", **nodes.variables)
    wait_for(
        lambda: (
            (
                nodes.second_holds("output.log")
                and len(list(submission.path.glob("sweep/runs/*/*/checkpoints"))) == 2
            )
            or sweep.poll() is not None
        )
    )
    assert nodes.second_holds("output.log"), sweep.communicate()[0]
    nodes.kill_second()
    printed, _ = sweep.communicate(timeout=400)
    assert sweep.returncode == 0 and printed.count("trial-000: score") == 1, printed
    (result,) = Sweep.read(submission.path / "sweep").trials["trial-000"].results
    assert [each.steps for each in result.runs.values()] == [2048, 2048]
    runs = list(submission.path.glob("sweep/runs/*/*"))
    for run in runs:
        assert [row["timesteps_total"] for row in read_metrics(run)] == list(range(64, 2049, 64))
    assert any(json.loads((run / "run.json").read_text())["started_from"] for run in runs)
