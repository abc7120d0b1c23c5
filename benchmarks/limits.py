"""Upper bounds on training speed: the network, the engine and peak FLOPs. Each runs until killed.

limits.py RECIPE_JSON PROGRESS_LOG network|engine|roof
"""

import sys
import time
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import progress_log
import torch
from gymnasium.spaces import Box
from torch.utils.flop_counter import FlopCounterMode

from evaluator.games.engine import LocalSource
from evaluator.games.settings import GameSettings
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.learning.execution.config import DTYPES, choose_execution, fastest_precision
from procgen_kit.learning.execution.hardware import prepare_process
from procgen_kit.learning.network import Columns, Network

Work = Callable[[], float]
"""Does one unit of work, and returns the equivalent number of training steps."""


def build_network(recipe: SimpleNamespace) -> Network:
    from models.impala_cnn_torch import Impala, ImpalaOptions

    keys = ("precision", "micro_batch_size", "channels_last", "cpu_kernels", "cuda_graphs")
    chosen = {"env_config": vars(recipe.env_config)} | {key: getattr(recipe, key) for key in keys}
    device, options = torch.device(recipe.device), vars(recipe.model.custom_model_config)
    model = Impala(Box(0, 255, (64, 64, 3), np.uint8), 15, ImpalaOptions(**options)).to(device)
    execution = choose_execution(AlgorithmSettings.model_validate(chosen), model, device)
    return Network(model, lambda columns: model(columns["obs"]), device, execution)


def network(recipe: SimpleNamespace) -> Work:
    """Work of one acting pass and `num_epochs` learning passes: no envs, PPO loss or optimiser."""
    net, envs = build_network(recipe), recipe.num_envs_per_env_runner
    count = max(envs, net.execution.micro_batch_size or recipe.minibatch_size)
    frames = torch.randint(256, (count, 64, 64, 3), dtype=torch.uint8, device=net.device)

    def loss(columns: Columns) -> dict[str, torch.Tensor]:
        logits, values = net(columns)
        return {"total_loss": logits.sum(-1) + values}

    def work() -> float:
        for batch in frames.split(envs):
            net.act({"obs": batch})
        for _ in range(recipe.num_epochs):
            net.backward(loss, {"obs": frames})["total_loss"].item()
        return count

    return work


def engine(recipe: SimpleNamespace) -> Work:
    source = LocalSource(np.random.SeedSequence(0), threads=recipe.threads)
    games = source.open(GameSettings(**vars(recipe.env_config)), recipe.num_envs_per_env_runner)
    rng = np.random.default_rng(0)
    return lambda: len(games.step(rng.integers(15, size=games.count)).ends)


def roof(recipe: SimpleNamespace) -> Work:
    """Work at the peak FLOP rate, counted in steps by the network's FLOPs (direct convolution)."""
    one_round = network(recipe)
    with FlopCounterMode(display=False) as counter:
        steps = one_round()
    device = torch.device(recipe.device)
    placement = {"device": device, "dtype": DTYPES[fastest_precision(device)]}

    def as_work(run: Callable[[], torch.Tensor]) -> Work:
        with FlopCounterMode(display=False) as once:
            run()
        equivalent_steps = steps * once.get_total_flops() / counter.get_total_flops()

        def work() -> float:
            run()[0, 0].sum().item()  # Blocks until the GPU, if any, has finished.
            return equivalent_steps

        return work

    def matrices(side: int) -> Work:
        matrix = torch.randn(side, side).to(**placement)  # type: ignore[call-overload]
        return as_work(lambda: matrix @ matrix)

    def convolution(width: int) -> Work:
        images, filters = (
            torch.randn(shape).to(memory_format=torch.channels_last, **placement)  # type: ignore[call-overload]
            for shape in ((32, width, 32, 32), (width, width, 3, 3))
        )
        return as_work(lambda: torch.conv2d(images, filters))

    sides = (1024, 2048) if device.type == "cpu" else (4096, 8192)
    return max([*map(matrices, sides), *map(convolution, (128, 256))], key=_best_speed)


def _best_speed(work: Work) -> float:
    speeds = []
    for _ in range(4):
        began = time.perf_counter()
        speeds.append(work() / (time.perf_counter() - began))
    return max(speeds)


def main() -> None:
    recipe = progress_log.read_recipe()
    prepare_process(recipe.threads)
    work = {"network": network, "engine": engine, "roof": roof}[sys.argv[3]](recipe)
    work()
    steps, next_log = 0.0, 0.0
    while True:
        if time.time() >= next_log:
            progress_log.log_steps(steps)
            next_log = time.time() + 0.2
        steps += work()


if __name__ == "__main__":
    main()
