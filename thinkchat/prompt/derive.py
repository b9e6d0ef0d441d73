"""Finding a template's dialect: read its spelling, switch thinking on, and prove the result."""

import re
import time
from dataclasses import replace
from functools import lru_cache

from thinkchat.errors import ThinkchatError
from thinkchat.prompt.dialect import NAME_THE_MARKERS, THINKING_ON, Dialect
from thinkchat.prompt.proof import flaw
from thinkchat.prompt.spelling import Spelling
from thinkchat.prompt.template import Template, TemplateRejects
from thinkchat.prompt.trials import ASK, Trials

PROBE_LIMIT_S = 10
_MOST_SWITCHES = 100
_OF_THINKING = re.compile("think|thought|reason|effort", re.IGNORECASE)


@lru_cache(maxsize=16)
def derive_dialect(template: Template) -> Dialect:
    """One that fails its proof comes back without markers, and says why in `unproven`."""
    deadline = time.monotonic() + PROBE_LIMIT_S
    trials = Trials(template, THINKING_ON, deadline)
    if ASK not in trials.prompt:
        raise ThinkchatError(
            f"{template.name} is not a chat template: it leaves the user's message out."
        )
    dialect = _proven(trials)
    if not _thinks(dialect, trials):
        dialect = _switched_on(dialect, trials, deadline) or dialect
    unasked = trials.render(variables=THINKING_ON | template.variables)
    return replace(dialect, off=dialect.ruled_out(unasked) is not None)


def _thinks(dialect: Dialect, trials: Trials) -> bool:
    return dialect.reasons and dialect.ruled_out(trials.on) is None


def _proven(trials: Trials) -> Dialect:
    template, spelling = trials.template, Spelling(trials)
    dialect = spelling.named(*template.markers) if template.markers else spelling.shown()
    if not (reason := flaw(dialect, trials)):
        return dialect
    remedy = "check --markers, or `markers` in the config file"
    return replace(
        Spelling(trials).plain(),
        direct="",
        unproven=f"{template.name} {reason}, so a prefill could land in the wrong place. To "
        f"prefill on this model, {remedy if template.markers else NAME_THE_MARKERS}.",
    )


def _switched_on(unswitched: Dialect, default: Trials, deadline: float) -> Dialect | None:
    """The dialect under the first variable that makes the template leave room for reasoning."""
    template = default.template
    switches = sorted(template.switches(), key=lambda each: not _OF_THINKING.search(each[0]))
    for name, value in switches[:_MOST_SWITCHES]:
        try:
            trials = Trials(template, THINKING_ON | {name: value}, deadline)
        except TemplateRejects:
            continue
        named = _OF_THINKING.search(f"{name} {value}") and trials.prompt != default.prompt
        if (
            name in THINKING_ON
            or ASK not in trials.prompt
            or (trials.on == default.on and not named)
        ):
            continue
        dialect = _proven(trials)
        # A tag that some other mode puts at the end of the prompt, such as <json>, is no block.
        sure = dialect.field or named or template.markers or _OF_THINKING.search(dialect.open)
        same = dialect.open == unswitched.open or not unswitched.reasons
        if same and _thinks(dialect, trials) and (sure or dialect.ruled_out(default.on)):
            return replace(dialect, switch=(name, value))
    return None
