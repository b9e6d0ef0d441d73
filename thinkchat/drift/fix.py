"""Patching a template so that it keeps the cached prefix, and proving that the patch helps."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from thinkchat.drift.check import Report, check_template
from thinkchat.drift.patches import ONE_LINE, PATCHES, Patch
from thinkchat.drift.simulate import lead_when_off
from thinkchat.errors import ThinkchatError
from thinkchat.prompt.dialect import THINKING_ON, Dialect
from thinkchat.prompt.template import Template

_MODES: list[dict[str, Any]] = [{}, THINKING_ON, dict.fromkeys(THINKING_ON, False)]
_PAST_BLOCK = """\
{#- A past reply's think block, as it stood in the prompt when the reply was generated. #}
{%- macro past_block(thought) %}
    {%- if thought %}{{- OPENING ~ thought ~ CLOSING }}
    {%- elif enable_thinking is not defined %}{{- EMPTY_UNSET }}
    {%- elif enable_thinking %}{{- EMPTY_ON }}
    {%- else %}{{- EMPTY_OFF }}
    {%- endif %}
{%- endmacro %}
"""
_PAST_TURN = """\
{%- macro past_turn(message) %}
    {%- set text = message['content'] or '' %}
    {%- if message.get('reasoning_content') is string or CLOSE_MARKER not in text %}
        {{- past_block(message.get('reasoning_content')) ~ text }}
    {%- else %}
        {{- past_block(text.split(CLOSE_MARKER)[0].split(OPEN_MARKER)[-1] | trim) }}
        {{- text.split(CLOSE_MARKER, 1)[1].lstrip('\\n') }}
    {%- endif %}
{%- endmacro %}
"""


@dataclass(frozen=True)
class Fix:
    """A template that is stable already comes back as it is, with no patches."""

    template: Template
    patches: tuple[Patch, ...]
    before: Report
    after: Report


def fix_template(template: Template) -> Fix:
    before = check_template(template)
    best = Fix(template, (), before, before)
    if before.stable:
        return best
    matching = [each for each in PATCHES if each.apply(template.source) != template.source]
    # A patch may help only together with another, so start from all and take away.
    if matching and before.dialect.reasons:
        best = _attempt(template, before, matching) or best
        for patch in reversed(matching):
            rest = [each for each in best.patches or matching if each is not patch]
            fewer = _attempt(template, before, rest) if rest else None
            if fewer and len(fewer.after.drifting) <= len(best.after.drifting):
                best = fewer
    if len(best.after.drifting) >= len(before.drifting):
        causes = dict.fromkeys(each.drifts[0].miss.cause for each in before.drifting)
        raise ThinkchatError(
            f"{template.name} drifts ({', '.join(causes)}), but no known patch helps it. "
            "`thinkchat template check` shows where it drifts."
        )
    return best


def fix_one_line(template: Template) -> Fix:
    """The widely shared patch for the Qwen3 family, whether or not it helps."""
    before = check_template(template)
    source = ONE_LINE.apply(template.source)
    if source == template.source or "reasoning_content" not in template.source:
        raise ThinkchatError(
            f"{template.name} has no bare last_query_index condition, so the one-line patch does "
            "not apply."
        )
    patched = replace(template, source=source)
    return Fix(patched, (ONE_LINE,), before, check_template(patched))


def _attempt(template: Template, before: Report, patches: list[Patch]) -> Fix | None:
    """None if the patched template fails, or harms anything that worked."""
    source = template.source
    for patch in patches:
        source = patch.apply(source)
    try:
        patched = replace(template, source=_macros(source, template, before.dialect) + source)
        after = check_template(patched)
        if _first_prompts(patched) != _first_prompts(template):
            return None
    except ThinkchatError:
        return None
    spelling = (before.dialect.open, before.dialect.close)
    if (after.dialect.open, after.dialect.close) != spelling:
        return None
    for old, new in zip(before.outcomes, after.outcomes, strict=True):
        if (new.not_run and not old.not_run) or (old.extends and new.drifts and not new.warning):
            return None
    return Fix(patched, tuple(patches), before, after)


def _first_prompts(template: Template) -> list[str]:
    ask = [{"role": "user", "content": "Hello"}]
    return [template.render(ask, variables=variables) for variables in _MODES]


def _macros(source: str, template: Template, dialect: Dialect) -> str:
    """Those that the patched source calls, in the dialect's spelling."""
    if "past_turn(" not in source and "past_block(" not in source:
        return ""
    text = _PAST_BLOCK + (_PAST_TURN if "past_turn(" in source else "")
    tails = [prompt.rpartition("Hello")[2] for prompt in _first_prompts(template)]
    header = tails[1].removesuffix(dialect.opened)

    def empty_block(tail: str) -> str:
        if tail == tails[1]:
            return dialect.opening + dialect.closing
        return tail[len(header) :] + lead_when_off(dialect, tail)

    unset, on, off = map(empty_block, tails)
    values = {
        "OPENING": dialect.opening,
        "CLOSING": dialect.closing,
        "OPEN_MARKER": dialect.open,
        "CLOSE_MARKER": dialect.close,
        "EMPTY_UNSET": unset,
        "EMPTY_ON": on,
        "EMPTY_OFF": off,
    }
    return re.sub(
        "|".join(values), lambda name: json.dumps(values[name[0]], ensure_ascii=False), text
    )
