"""Report whether an experiment fits the limits, here and on the rules' AWS instance type."""

from collections.abc import Iterator
from dataclasses import dataclass

from evaluator.documents.text import format_duration
from evaluator.limits.memory import GIB
from evaluator.rules.ranges import longest_episode
from evaluator.rules.rules import Gpu, Rules
from procgen_kit.training.gpu_costs import GpuCosts, HostWork
from procgen_kit.training.profile import MeasuredTraining, StepCosts

# Each pair is (slow estimate, fast estimate). Small convolutions reach this share of a GPU's peak
# fp32 FLOPS. For scale, the 2020 kit's 2,000 steps/s on a T4 was 15%, including all overheads.
_SHARE_OF_PEAK = (0.10, 0.35)
_SECONDS_PER_LAUNCH = (20e-6, 8e-6)  # For torch to dispatch an operation and CUDA to queue it.
_LONG_GAMES = ("bigfish", "bossfight", "plunder")


@dataclass(frozen=True)
class Speeds:
    """Steps per second in training and in a rollout."""

    training: float
    rollout: float


def projected_speeds(costs: StepCosts, gpu_costs: GpuCosts, gpu: Gpu) -> list[Speeds]:
    """Return a slow and a fast estimate of the speeds on `gpu`.

    In the slow one, the CPU and the GPU take turns. In the fast one, they work at the same time.
    """

    def speed(flops: float, host: HostWork, fast: bool) -> float:
        on_gpu = flops / (_SHARE_OF_PEAK[fast] * gpu.tflops * 1e12)
        on_cpu = host.seconds + host.launches * _SECONDS_PER_LAUNCH[fast]
        return 1 / (costs.env_seconds + (max(on_gpu, on_cpu) if fast else on_gpu + on_cpu))

    return [
        Speeds(
            speed(costs.training_flops, gpu_costs.training, fast),
            speed(costs.acting_flops, gpu_costs.rollout, fast),
        )
        for fast in (False, True)
    ]


def fit_report(
    rules: Rules,
    measured: MeasuredTraining,
    costs: StepCosts,
    gpu_costs: GpuCosts | str,
    host: str,
) -> Iterator[str]:
    """Yield the report's lines. If `gpu_costs` is text, it says why they are unknown."""
    instance = rules.instance
    rollout = 1 / (costs.acting_seconds + costs.env_seconds)
    yield f"Measured on this host ({host}), playing bossfight, the slowest game to render:"
    yield from _time_lines(rules, measured, [Speeds(measured.steps_per_second, rollout)])
    yield _memory_line("memory", measured.peak_memory, instance.memory_gib)
    if instance.gpu and measured.peak_gpu_memory is not None:
        yield _memory_line("GPU memory", measured.peak_gpu_memory, instance.gpu.memory_gib)
    if (gpu := instance.gpu) and isinstance(gpu_costs, GpuCosts):
        yield f"\nProjected to the {instance.name}'s {gpu.name}, and not measured:"
        yield from _time_lines(rules, measured, projected_speeds(costs, gpu_costs, gpu))
        yield _memory_line("GPU memory", gpu_costs.memory_gib * GIB, gpu.memory_gib)
        yield from _projection_basis(costs, gpu_costs, gpu)
    elif gpu:
        yield f"\nNot projected to the {gpu.name}: {gpu_costs}"
    yield "\nThis short run does not show memory that grows later, such as a replay buffer."


def _projection_basis(costs: StepCosts, gpu_costs: GpuCosts, gpu: Gpu) -> Iterator[str]:
    phases = (
        ("training", costs.training_flops, gpu_costs.training),
        ("rollout", costs.acting_flops, gpu_costs.rollout),
    )
    for phase, flops, host in phases:
        yield (
            f"  Per step of {phase}, as measured here: {flops / 1e9:.3g} GFLOP, "
            f"{host.launches:.3g} GPU operations, {host.seconds * 1e6:.0f} µs of other host work "
            f"and {costs.env_seconds * 1e6:.0f} µs in the env."
        )
    slow, fast = _SECONDS_PER_LAUNCH
    yield (
        f"  Assumed: {_SHARE_OF_PEAK[0]:.0%} to {_SHARE_OF_PEAK[1]:.0%} of the {gpu.name}'s "
        f"{gpu.tflops:g} fp32 TFLOPS, {fast * 1e6:g} to {slow * 1e6:g} µs to launch an operation, "
        "and this host's CPU and start-up time."
    )


def _time_lines(rules: Rules, measured: MeasuredTraining, speeds: list[Speeds]) -> Iterator[str]:
    """Check the time limits. `speeds` holds one measurement, or a slow and a fast estimate."""
    allowed = max(0, rules.train_time - measured.start_up_seconds)
    reached = [min(rules.steps, speed.training * allowed) for speed in speeds]
    yield (
        f"  training: {_range([f'{speed.training:,.0f}' for speed in speeds])} steps/s, so "
        f"{_range([f'{steps:,.0f}' for steps in reached])} of {rules.steps:,} steps in "
        f"{format_duration(rules.train_time)}: {_fits([steps == rules.steps for steps in reached])}"
    )
    allowed = max(0, rules.rollout_time - measured.start_up_seconds)
    lengths = [f"{speed.rollout * allowed / rules.episodes:,.0f}" for speed in speeds]
    yield (
        f"  rollout: {_range([f'{speed.rollout:,.0f}' for speed in speeds])} steps/s, so "
        f"{rules.episodes:,} episodes fit in {format_duration(rules.rollout_time)} "
        f"if they average under {_range(lengths)} steps"
    )
    for game in _LONG_GAMES:
        seconds = [rules.episodes * longest_episode(game) / s.rollout for s in reversed(speeds)]
        verdict = _fits([each <= allowed for each in seconds])
        yield (
            f"    {game}, if every episode lasts its full {longest_episode(game):,} steps: "
            f"{_range(list(map(format_duration, seconds)))}: {verdict}"
        )


def _memory_line(name: str, peak: float, allowed_gib: float) -> str:
    verdict = _fits([peak <= allowed_gib * GIB])
    return f"  peak {name}: {peak / GIB:.1f} of {allowed_gib:g} GiB: {verdict}"


def _range(bounds: list[str]) -> str:
    return " to ".join(dict.fromkeys(bounds))


def _fits(by_estimate: list[bool]) -> str:
    return "fits" if all(by_estimate) else "may fit" if any(by_estimate) else "does not fit"
