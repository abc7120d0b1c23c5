"""Report whether an experiment fits the limits, here and on the rules' AWS instance type."""

from collections.abc import Iterator
from dataclasses import dataclass

from evaluator.limits.memory import GIB
from evaluator.rules.ranges import longest_episode
from evaluator.rules.rules import Gpu, Rules
from procgen_kit.reports.tables import format_duration
from procgen_kit.sampling.episodes import MAX_ROLLOUT_ENVS
from procgen_kit.training.profile import MeasuredTraining, StepCosts

# Each pair is (slow estimate, fast estimate). Small convolutions reach this share of a GPU's peak
# fp32 FLOPS. For scale, the 2020 kit's 2,000 steps/s on a T4 was 15%, including all overheads.
_SHARE_OF_PEAK = (0.10, 0.35)
_INFERENCE_LATENCY_S = (0.003, 0.001)
_LONG_GAMES = ("bigfish", "bossfight", "plunder")


@dataclass(frozen=True)
class Speeds:
    """Steps per second in training and in a rollout."""

    training: float
    rollout: float


def projected_speeds(costs: StepCosts, envs: int, gpu: Gpu) -> list[Speeds]:
    """Return a slow and a fast estimate of the speeds on `gpu`."""

    def speed(flops: float, envs: int, share: float, latency: float) -> float:
        compute_seconds = flops / (share * gpu.tflops * 1e12)
        return 1 / (compute_seconds + latency * costs.decisions / envs + costs.env_seconds)

    return [
        Speeds(
            speed(costs.training_flops, envs, share, latency),
            speed(costs.acting_flops, MAX_ROLLOUT_ENVS, share, latency),
        )
        for share, latency in zip(_SHARE_OF_PEAK, _INFERENCE_LATENCY_S, strict=True)
    ]


def fit_report(
    rules: Rules, measured: MeasuredTraining, costs: StepCosts, envs: int, host: str
) -> Iterator[str]:
    instance = rules.instance
    rollout = 1 / (costs.acting_seconds + costs.env_seconds)
    yield f"Measured on this host ({host}), playing bossfight, the slowest game to render:"
    yield from _time_lines(rules, measured, [Speeds(measured.steps_per_second, rollout)])
    yield _memory_line("memory", measured.peak_memory, instance.memory_gib)
    if instance.gpu and measured.peak_gpu_memory is not None:
        yield _memory_line("GPU memory", measured.peak_gpu_memory, instance.gpu.memory_gib)
    if instance.gpu and not costs.acting_flops:
        yield f"\nNot projected to the {instance.gpu.name}: FLOPs can be counted only in PyTorch."
    elif gpu := instance.gpu:
        yield f"\nProjected to the {instance.name}'s {gpu.name}, and not measured:"
        yield from _time_lines(rules, measured, projected_speeds(costs, envs, gpu))
        yield (
            f"  This assumes {costs.training_flops / 1e9:.3g} GFLOP per step in training and "
            f"{costs.acting_flops / 1e9:.3g} in rollout, as counted; {_SHARE_OF_PEAK[0]:.0%} to "
            f"{_SHARE_OF_PEAK[1]:.0%} of the {gpu.name}'s {gpu.tflops:g} fp32 TFLOPS;\n  "
            f"{_INFERENCE_LATENCY_S[1] * 1e3:g} to {_INFERENCE_LATENCY_S[0] * 1e3:g} ms of latency "
            "per inference pass; and this host's start-up time and "
            f"{costs.env_seconds * 1e6:.0f} µs per env step, with no overlap of env and GPU."
        )
    yield "\nThis short run does not show memory that grows later, such as a replay buffer."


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


def _memory_line(name: str, peak: int, allowed_gib: float) -> str:
    verdict = _fits([peak <= allowed_gib * GIB])
    return f"  peak {name}: {peak / GIB:.1f} of {allowed_gib:g} GiB: {verdict}"


def _range(bounds: list[str]) -> str:
    return " to ".join(dict.fromkeys(bounds))


def _fits(by_estimate: list[bool]) -> str:
    return "fits" if all(by_estimate) else "may fit" if any(by_estimate) else "does not fit"
