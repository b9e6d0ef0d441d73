"""95% intervals that stay honest on few, skewed values."""

import math
import random
from collections.abc import Callable, Sequence
from statistics import fmean

Interval = tuple[float, float]
_RESAMPLES = 2000
_Z = 1.96


def mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def case_interval(values_by_case: Sequence[Sequence[float]]) -> Interval | None:
    """For the mean of all runs. Repeats of one case are not independent, so cases are the sample.

    Values that are all 0 or 1 are a rate, and get Wilson's interval for that many cases: resampling
    cases that are all right would claim certainty.
    """
    cases = [values for values in values_by_case if values]
    runs = [value for values in cases for value in values]
    if runs and all(value in (0, 1) for value in runs):
        return _wilson(fmean(runs), len(cases))
    if len(cases) < 2:
        return None
    import numpy

    sums, counts = numpy.array([(math.fsum(values), len(values)) for values in cases]).T
    draw = numpy.random.RandomState(0).randint
    batches = (draw(len(cases), size=(100, len(cases))) for _ in range(_RESAMPLES // 100))
    means = [sums[picks].sum(axis=1) / counts[picks].sum(axis=1) for picks in batches]
    low, high = numpy.percentile(means, (2.5, 97.5))
    return float(low), float(high)


def bootstrap(
    values: Sequence[float], statistic: Callable[[Sequence[float]], float] = fmean
) -> Interval | None:
    """The percentile bootstrap, seeded so that the same results give the same report."""
    if len(values) < 2:
        return None
    draw = random.Random(0).choices
    samples = sorted(statistic(draw(values, k=len(values))) for _ in range(_RESAMPLES))
    return samples[_RESAMPLES // 40], samples[-1 - _RESAMPLES // 40]


def _wilson(rate: float, count: int) -> Interval:
    centre = rate + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
