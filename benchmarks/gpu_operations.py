"""Count, on the tests' emulated GPU, the operations that experiments launch. It needs no GPU.

examples:
  python benchmarks/gpu_operations.py experiments/cpu.yaml experiments/strong.yaml
"""

import argparse
import importlib
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))


def count_operations(file: Path, gpu: Any) -> tuple[int, int]:
    """Return the operations of one acting pass, and of one minibatch of the main update."""
    from procgen_kit.experiment.experiment import check_experiment
    from procgen_kit.experiment.file import read_experiment
    from procgen_kit.plugins.catalogue import PluginRegistry
    from procgen_kit.training.loop import train_batch
    from procgen_kit.training.profile import short_run

    registry = PluginRegistry(ROOT)
    _, name, document = read_experiment(file)
    experiment = check_experiment(name, document, registry)
    with short_run(
        experiment, registry, num_envs_per_env_runner=2, rollout_fragment_length=2
    ) as run:
        algorithm: Any = run.algorithm
        for _ in range(2):  # Get past the self-check, and SOAP's first new basis.
            train_batch(run)
        gpu.reset_counts()
        policy, batch = run.policy, algorithm.sample()
        acting = gpu.launches.total() // gpu.launches["download"]
        totals = []
        for epochs in (1, 2):  # The batch is so small that an epoch is one minibatch.
            policy.settings = policy.settings.model_copy(update={"num_epochs": epochs})
            gpu.reset_counts()
            policy.learn_on_batch(batch)
            totals.append(gpu.launches.total())
    return acting, totals[1] - totals[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="experiments that train in minibatches")
    files = parser.parse_args().files
    importlib.import_module("procgen_kit.plugins.libraries").before_importing_ray()
    with importlib.import_module("tests.emulated_gpu").EmulatedGpu() as gpu:
        for file in files:
            acting, minibatch = count_operations(file, gpu)
            print(f"{file.stem}: {acting} per acting pass, {minibatch} per minibatch")


if __name__ == "__main__":
    main()
