"""Compare the evaluator's aggregate statistics with rliable's, on the same scores.

rliable needs older libraries than the kit's, so run this in a separate virtual environment:

    python3 -m venv /tmp/rliable && /tmp/rliable/bin/pip install rliable 'arch==7.2.0' 'pandas<3'
    PYTHONPATH=. /tmp/rliable/bin/python benchmarks/check_aggregates.py
"""

import sys

import numpy as np
from rliable import library, metrics

from evaluator.scoring import aggregates

RESAMPLING_NOISE = 0.007


def main() -> int:
    a, b = (np.random.RandomState(seed).normal(seed / 5, 0.3, (5, 6)).round(1) for seed in (1, 2))
    sample, agree = aggregates.ScoreSample(a[:, :, None].tolist()), True
    for ours, theirs in [
        (aggregates.mean, metrics.aggregate_mean),
        (aggregates.interquartile_mean, metrics.aggregate_iqm),
    ]:
        value, bounds = library.get_interval_estimates(
            {"a": a}, lambda scores, statistic=theirs: np.array([statistic(scores)]), reps=10_000
        )
        found = sample.interval(ours)
        expected = aggregates.Interval(value["a"].item(), *bounds["a"][:, 0])
        print(f"{ours.__name__}: {found:.6f}, and rliable {expected:.6f}")
        agree &= bool(np.isclose(found.value, expected.value))
        agree &= np.allclose(found, expected, rtol=0, atol=RESAMPLING_NOISE)
    pair = aggregates.probability_of_improvement(a, b), metrics.probability_of_improvement(b, a)
    print("probability of improvement: {:.6f}, and rliable {:.6f}".format(*pair))
    return 0 if agree and np.isclose(*pair) else 1


if __name__ == "__main__":
    sys.exit(main())
