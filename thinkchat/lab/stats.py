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


def bootstrap(
    values: Sequence[float], statistic: Callable[[Sequence[float]], float] = fmean
) -> Interval | None:
    """The percentile bootstrap, seeded so that the same results give the same report."""
    if len(values) < 2:
        return None
    draw = random.Random(0).choices
    samples = sorted(statistic(draw(values, k=len(values))) for _ in range(_RESAMPLES))
    return samples[_RESAMPLES // 40], samples[-1 - _RESAMPLES // 40]


def wilson(outcomes: Sequence[bool]) -> Interval | None:
    if not outcomes:
        return None
    count, rate = len(outcomes), fmean(outcomes)
    centre = rate + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
