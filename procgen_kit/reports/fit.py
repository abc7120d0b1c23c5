"""Will an experiment fit the rules? As measured on this host, and projected to the instance."""

from collections.abc import Iterator
from dataclasses import dataclass

from evaluator.limits.memory import GIB
from evaluator.rules.ranges import longest_episode
from evaluator.rules.rules import Gpu, Rules
from procgen_kit.reports.tables import format_duration
from procgen_kit.sampling.episodes import MAX_ROLLOUT_ENVS
from procgen_kit.training.profile import MeasuredTraining, StepCosts

# The share of a GPU's fp32 peak that small convolutions reach, and the wait for one acting pass.
# For scale: the 2020 kit's 2,000 steps/s on a T4 was 15% of its peak, with all overheads.
_SHARE_OF_PEAK = (0.10, 0.35)
_TURN_SECONDS = (0.003, 0.001)
_LONG_GAMES = ("bigfish", "bossfight", "plunder")


@dataclass(frozen=True)
class Speeds:
    """Steps a second."""

    training: float
    rollout: float


def projected(counted: StepCosts, envs: int, gpu: Gpu) -> list[Speeds]:
    """The slow end of the range, and the fast."""

    def speed(flops: float, envs: int, share: float, turn: float) -> float:
        arithmetic, waiting = flops / (share * gpu.tflops * 1e12), turn * counted.decisions / envs
        return 1 / (arithmetic + waiting + counted.env_seconds)

    return [
        Speeds(
            speed(counted.training_flops, envs, *end),
            speed(counted.acting_flops, MAX_ROLLOUT_ENVS, *end),
        )
        for end in zip(_SHARE_OF_PEAK, _TURN_SECONDS, strict=True)
    ]


def fit_report(
    rules: Rules, trial: MeasuredTraining, counted: StepCosts, envs: int, host: str
) -> Iterator[str]:
    instance = rules.instance
    rollout = 1 / (counted.acting_seconds + counted.env_seconds)
    yield f"Measured on this host ({host}), playing bossfight, the slowest game to draw:"
    yield from _answers(rules, trial, [Speeds(trial.steps_per_second, rollout)])
    yield _memory("memory", trial.peak_memory, instance.memory_gib)
    if instance.gpu and trial.peak_gpu_memory is not None:
        yield _memory("GPU memory", trial.peak_gpu_memory, instance.gpu.memory_gib)
    if instance.gpu and not counted.acting_flops:
        yield f"\nNot projected to the {instance.gpu.name}: only torch's arithmetic can be counted."
    elif gpu := instance.gpu:
        yield f"\nProjected to the {instance.name}'s {gpu.name}, and not measured:"
        yield from _answers(rules, trial, projected(counted, envs, gpu))
        yield (
            f"  It assumes {counted.training_flops / 1e9:.3g} GFLOP a step in training and "
            f"{counted.acting_flops / 1e9:.3g} in rollout, as counted; {_SHARE_OF_PEAK[0]:.0%} to "
            f"{_SHARE_OF_PEAK[1]:.0%} of the {gpu.name}'s {gpu.tflops:g} fp32 TFLOPS;\n  "
            f"{_TURN_SECONDS[1] * 1e3:g} to {_TURN_SECONDS[0] * 1e3:g} ms of waiting for each "
            f"acting pass; and this host's start-up and {counted.env_seconds * 1e6:.0f} µs a step "
            "in the env, with no overlap."
        )
    yield "\nMemory that grows later, such as a replay's, is not seen in so short a run."


def _answers(rules: Rules, trial: MeasuredTraining, ends: list[Speeds]) -> Iterator[str]:
    """`ends` is one measurement, or a range from slow to fast."""
    allowed = max(0, rules.train_time - trial.start_up_seconds)
    reached = [min(rules.steps, end.training * allowed) for end in ends]
    yield (
        f"  training: {_range([f'{end.training:,.0f}' for end in ends])} steps/s, so "
        f"{_range([f'{steps:,.0f}' for steps in reached])} of {rules.steps:,} steps in "
        f"{format_duration(rules.train_time)}: {_fits([steps == rules.steps for steps in reached])}"
    )
    allowed = max(0, rules.rollout_time - trial.start_up_seconds)
    lengths = [f"{end.rollout * allowed / rules.episodes:,.0f}" for end in ends]
    yield (
        f"  rollout: {_range([f'{end.rollout:,.0f}' for end in ends])} steps/s, so "
        f"{rules.episodes:,} episodes fit in {format_duration(rules.rollout_time)} "
        f"if they average under {_range(lengths)} steps"
    )
    for game in _LONG_GAMES:
        seconds = [rules.episodes * longest_episode(game) / end.rollout for end in reversed(ends)]
        verdict = _fits([each <= allowed for each in seconds])
        yield (
            f"    {game}, if every episode lasts its full {longest_episode(game):,} steps: "
            f"{_range(list(map(format_duration, seconds)))}: {verdict}"
        )


def _memory(name: str, peak: int, allowed_gib: float) -> str:
    verdict = _fits([peak <= allowed_gib * GIB])
    return f"  peak {name}: {peak / GIB:.1f} of {allowed_gib:g} GiB: {verdict}"


def _range(ends: list[str]) -> str:
    return " to ".join(dict.fromkeys(ends))


def _fits(at_each_end: list[bool]) -> str:
    return "fits" if all(at_each_end) else "may fit" if any(at_each_end) else "does not fit"
