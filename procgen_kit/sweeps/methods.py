"""Each method of search, as Tune's searcher and scheduler."""

from typing import Any

from ray import tune
from ray.tune import schedulers

from procgen_kit.experiment.space import LISTS, Open
from procgen_kit.sweeps.plan import Plan, Point

REDUCTION = 3  # Of the trials at a rung, one in this many goes on.


def search(plan: Plan, points: list[Point]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Tune's space, and its settings. The first trials that it makes are of `points`, in order."""
    method, domains = plan.sweep.method, {key: _domain(each) for key, each in plan.space.items()}
    if method == "bohb":
        from ray.tune.search.bohb import TuneBOHB

        searcher = TuneBOHB(
            points_to_evaluate=[{"point": each} for each in points],
            seed=plan.sweep.search_seed + len(points),  # Or a resumed sweep would draw them again.
        )
        scheduler = schedulers.HyperBandForBOHB(max_t=plan.stages, reduction_factor=REDUCTION)
        return {"point": domains}, {
            "search_alg": searcher,
            "scheduler": scheduler,
            "num_samples": plan.count,
        }
    settings = {}
    if method == "asha":
        settings["scheduler"] = schedulers.ASHAScheduler(
            max_t=plan.stages, reduction_factor=REDUCTION
        )
    if method == "pbt":
        # From a list, it steps to a neighbour. In a range, it scales the value by 0.8 or 1.2.
        lists = {k: list(range(len(v))) for k, (kind, v) in plan.space.items() if kind in LISTS}
        settings["scheduler"] = schedulers.PopulationBasedTraining(
            time_attr="training_iteration",
            perturbation_interval=1,
            hyperparam_mutations={"point": domains | lists},
            custom_explore_fn=lambda config: {"point": _within(plan, config["point"])},
            synch=True,
            log_config=False,
        )
    return {"point": tune.grid_search(points)}, settings


def _domain(each: Open) -> Any:
    if each.kind in LISTS:
        return tune.choice(list(range(len(each.values))))
    least, most = each.values
    return (
        tune.randint(least, most + 1)
        if each.kind == "randint"
        else getattr(tune, each.kind)(float(least), float(most))
    )


def _within(plan: Plan, point: Point) -> Point:
    """Scaling can take a value out of its range, as a gamma past 1."""
    ranges = {key: values for key, (kind, values) in plan.space.items() if kind not in LISTS}
    return point | {key: min(max(point[key], a), b) for key, (a, b) in ranges.items()}
