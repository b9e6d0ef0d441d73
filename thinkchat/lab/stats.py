"""95% intervals that stay honest on few, skewed values."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean
from typing import TypeVar

from thinkchat.support.records import Record

Interval = tuple[float, float]
ENOUGH_CASES = 20  # To rely on a finding.
_RESAMPLES = 2000
_Z = 1.96
_Case = TypeVar("_Case")
_Key = TypeVar("_Key", bound=Hashable)


class Estimate(Record, frozen=True):
    """A figure and its 95% interval. Either is None where there is too little to tell."""

    value: float | None
    interval: Interval | None


def grouped(pairs: Iterable[tuple[_Key, _Case]]) -> defaultdict[_Key, list[_Case]]:
    groups = defaultdict[_Key, list[_Case]](list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def estimate(samples: Iterable[tuple[Hashable, float | None]]) -> Estimate:
    """The mean of the known values. Each comes with what makes it a repeat, such as its prompt."""
    cases = list(grouped((case, value) for case, value in samples if value is not None).values())
    return Estimate(mean([value for case in cases for value in case]), case_interval(cases))


def mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def case_interval(values_by_case: Sequence[Sequence[float]]) -> Interval | None:
    """For the mean of all runs. Repeats of one case are not independent, so cases are the sample.

    Truth values are a rate, and get Wilson's interval for that many cases: resampling cases that
    are all right would claim certainty.
    """
    cases = [values for values in values_by_case if values]
    runs = [value for values in cases for value in values]
    if runs and all(isinstance(value, bool) for value in runs):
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
    values: Sequence[_Case], statistic: Callable[[list[_Case]], float], resamples: int = _RESAMPLES
) -> Interval | None:
    """The percentile bootstrap, seeded so that the same results give the same report."""
    if len(values) < 2:
        return None
    draw = random.Random(0).choices
    samples = sorted(statistic(draw(values, k=len(values))) for _ in range(resamples))
    return samples[resamples // 40], samples[-1 - resamples // 40]


def gain_interval(gains: list[float]) -> Interval:
    """Agresti and Min's, for paired cases: two made-up ones keep agreement from looking certain."""
    count = len(gains) + 2
    centre = sum(gains) / count
    spread = _Z * math.sqrt(sum(gain**2 for gain in gains) + 1 - count * centre**2) / count
    return max(-1.0, centre - spread), min(1.0, centre + spread)


def gain_in_words(interval: Interval) -> str:
    low, high = interval
    return f"difference, 95% interval: {low * 100:+.0f} to {high * 100:+.0f} points"


def _wilson(rate: float, count: int) -> Interval:
    centre = rate + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
