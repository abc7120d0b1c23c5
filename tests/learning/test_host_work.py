"""The CPU's work in driving a GPU: operations launched, and waits. Counted on the emulated GPU."""

from pathlib import Path

import pytest

from models import inputs
from models.image_network import ImageNetwork
from procgen_kit.experiment.file import read_experiment
from procgen_kit.training import gpu_costs
from procgen_kit.training.loop import train_batch
from procgen_kit.training.profile import StepCosts, count_costs, short_run

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
SMALL = ("config.num_envs_per_env_runner=4", "config.rollout_fragment_length=2")
NO_ENV_TIME = StepCosts(0, 0, decisions=1, acting_seconds=0, env_seconds=0)


def has_a_learning_loop_of_the_kit_s(path):
    """RLlib's own algorithms read their statistics after every minibatch."""
    run = read_experiment(path).document.section("run").data
    return run not in ("PPO", "APPO", "IMPALA", "DQN", "APEX", "RandomPolicy")


def update_counts(gpu, run, epochs):
    """Return the launches and the waits of one update that has so many epochs."""
    policy, batch = run.policy, run.algorithm.sample()
    keys = [key for key in ("num_epochs", "aux_epochs") if hasattr(policy.settings, key)]
    policy.settings = policy.settings.model_copy(update=dict.fromkeys(keys, epochs))
    gpu.reset_counts()
    policy.learn_on_batch(batch)
    return gpu.launches.total(), sorted(gpu.waits)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_small_network_with_muon_launches_at_most_405_operations_a_minibatch(
    emulated_gpu, experiment_from, registry, resumed
):
    three_stages = "config.model.custom_model_config.channels=[16, 32, 64]"
    strong = experiment_from(*SMALL, three_stages, path=EXPERIMENTS / "strong.yaml")
    with short_run(strong, registry) as run:
        train_batch(run)
        if resumed:  # A checkpoint stores every tensor in the contiguous layout.
            state = run.policy.state_dict()
            for moments in (each for saved in state["optimizers"] for each in saved.values()):
                moments |= {name: moment.contiguous() for name, moment in moments.items()}
            run.policy.load_state_dict(state)
        one, two = (update_counts(emulated_gpu, run, epochs)[0] for epochs in (1, 2))
        assert 200 < two - one <= 405

        emulated_gpu.reset_counts()
        run.algorithm.sample()
        passes = emulated_gpu.launches["download"]
        assert passes == len(emulated_gpu.waits) == 3
        assert emulated_gpu.launches.total() <= 45 * passes


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    list(filter(has_a_learning_loop_of_the_kit_s, sorted(EXPERIMENTS.glob("*.yaml")))),
    ids=lambda path: path.stem,
)
def test_no_learning_loop_waits_for_the_gpu(emulated_gpu, experiment_from, registry, file):
    with short_run(experiment_from(*SMALL, path=file), registry) as run:
        update_counts(emulated_gpu, run, epochs=1)  # The self-check waits, once.
        short, long = (update_counts(emulated_gpu, run, epochs) for epochs in (1, 5))
    assert long[0] > 2 * short[0] and long[1] == short[1]


def test_a_model_s_metrics_do_not_make_the_loop_wait(emulated_gpu, build, monkeypatch):
    run = build("config.num_gpus=1")
    model = type(run.policy.model)
    monkeypatch.setattr(model, "metrics", lambda self: {"size": 3.0}, raising=False)
    assert train_batch(run)["learner"]["model_size"] == 3
    short, long = (update_counts(emulated_gpu, run, epochs)[1] for epochs in (1, 2))
    assert long == short


@pytest.mark.slow
@pytest.mark.parametrize("name", ["strong", "recurrent"])
def test_fit_s_count_on_a_cpu_is_close_to_a_full_batch_s_on_a_gpu(
    request, experiment_from, registry, name
):
    sizes = ("num_envs_per_env_runner=8", "rollout_fragment_length=4", "minibatch_size=16")
    experiment = experiment_from(*(f"config.{x}" for x in sizes), path=EXPERIMENTS / f"{name}.yaml")
    counted = gpu_costs.count_gpu_costs(experiment, registry, NO_ENV_TIME).training.launches * 32
    gpu = request.getfixturevalue("emulated_gpu")
    with short_run(experiment, registry) as run:
        train_batch(run)
        gpu.reset_counts()
        train_batch(run)
    assert counted == pytest.approx(gpu.launches.total(), rel=0.1)


@pytest.mark.slow
def test_extrapolated_gpu_memory_is_close_to_a_full_batch_s(experiment_from, registry):
    sizes = ("num_envs_per_env_runner=64", "rollout_fragment_length=4", "minibatch_size=128")
    path = EXPERIMENTS / "impala-baseline.yaml"
    experiment = experiment_from(*(f"config.{x}" for x in sizes), path=path)
    estimate = gpu_costs.estimate_gpu_gib(experiment, registry) - gpu_costs.CUDA_CONTEXT_GIB
    whole = gpu_costs._peak_bytes(experiment, registry, 64)
    assert whole > 128 * 0.5e6  # The first feature map and its pooling indices are 0.26 MB a frame.
    assert estimate / gpu_costs.ALLOCATOR_FACTOR * 2**30 == pytest.approx(whole, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flatten",
    [lambda x: x.view(len(x), -1), lambda x: x.masked_fill(x > 1e4, -1e9).flatten(1)],
    ids=["view", "a constant beyond fp16"],
)
def test_costs_are_counted_for_a_model_that_needs_a_fallback(
    experiment_from, registry, monkeypatch, flatten
):
    monkeypatch.setattr(ImageNetwork, "flattened", lambda self, x: flatten(x))
    monkeypatch.setattr(
        inputs, "normalise_frames", lambda x, *_: x.movedim(3, 1).contiguous() / 255
    )
    experiment = experiment_from("config.precision=auto")
    costs = count_costs(experiment, registry, seconds=0.01)
    assert gpu_costs.count_gpu_costs(experiment, registry, costs).training.launches > 1
