"""How many of an experiment's runs are written at once."""

import math
from statistics import fmean

from thinkchat.backends.pool import Pool
from thinkchat.backends.protocol import Capabilities
from thinkchat.generate.leanings import SHARE_WHEN_WATCHING
from thinkchat.lab.experiment import Plan
from thinkchat.text import estimate_tokens

MOST_AT_ONCE = 64
_USUAL_REPLY = 2000  # Tokens, where no limit is set.
_ROWS = 4  # CPU kernels work on so many rows at a time: seven lanes are slower than four.


def _lanes_each(plan: Plan) -> float:
    """A probe that had to wait for a lane would come too late to end its thought."""
    exits = any(preset.exit_when_sure is not None for preset in plan.presets)
    return 1 + SHARE_WHEN_WATCHING if exits or plan.settings.probes else 1


def fitting(plan: Plan, capabilities: Capabilities, spare: int = 0) -> int:
    """The default. `spare` lanes are left to others."""
    count = int((capabilities.lanes - spare) / _lanes_each(plan))
    if capabilities.context and not plan.settings.source.remote:  # The lanes share it.
        prompt = fmean(estimate_tokens(case.prompt) for case in plan.cases)
        reply = plan.settings.sampling.max_tokens or _USUAL_REPLY
        count = min(count, int(capabilities.context // (prompt + reply)))
    if capabilities.place == "CPU" and count > _ROWS:
        count -= count % _ROWS
    return max(1, count)


async def open_for(pool: Pool, plan: Plan, parallel: int | None) -> Capabilities:
    """The embedded engine is loaded with as many lanes as `parallel` runs need."""
    source = plan.settings.source
    capabilities = await pool.open(source)
    lanes = min(MOST_AT_ONCE, math.ceil((parallel or 0) * _lanes_each(plan)))
    if lanes > capabilities.lanes and parallel != 1 and not source.remote:
        return await pool.reload(source, lanes)
    return capabilities
