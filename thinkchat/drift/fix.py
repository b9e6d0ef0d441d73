"""Patching a template so that it keeps the cached prefix, and proving that the patch helps.

A patch is keyed on the template's content, and kept only if it helps, breaks no scenario and leaves
the first prompt as it is. It may call the macros `past_block` and `past_turn`, which are added.

No edit may tell empty reasoning from none: llama-server removes an empty field before it renders.
"""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from thinkchat.drift.check import Report, check_template, lead_when_off
from thinkchat.prompt.derive import user
from thinkchat.prompt.dialect import KEEP_SWITCHES, THINKING_ON, Dialect
from thinkchat.prompt.template import Template
from thinkchat.support.errors import ThinkchatError

_KEEPS = (
    "Old reasoning stays in the prompt: it fills the context, and the model sees text that its "
    "makers removed."
)
_KEEPS_EMPTY = "Past replies without reasoning keep the empty block that they were generated after."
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
class Patch:
    """Patterns in a template with their replacements. `effect` is what changes for the model."""

    summary: str
    effect: str
    edits: tuple[tuple[str, str], ...]

    def apply(self, source: str) -> str:
        for pattern, replacement in self.edits:
            source = re.sub(pattern, replacement, source)
        return source


def _code(*pieces: str) -> str:
    """A pattern for pieces of template code, however they are indented."""
    return r"\s{0,80}".join(map(re.escape, pieces))


def _keep_switch(name: str, value: str) -> Patch:
    default = f"{{%- set {name} = {name} if {name} is defined else {value} %}}\n"
    return Patch(
        f"make the template's own switch {name} default to {value}",
        "Old reasoning stays in the prompt and fills the context. The template offers this mode "
        "itself, and a request can still switch it off.",
        ((rf"(?s)\A(?=.*\b{name}\b)", default),),
    )


_AFTER_LAST_QUESTION = (
    r"\b(?:loop\.index0|idx) ?> ?(?:\w{1,20}\.)?last_(?:query|user)_(?:index|idx)(?:\.value)?\b"
)
_ANY_REASONING = (
    "message.reasoning or message.reasoning_content or message.thinking or "
    '(message.content and message.content[0].type == "thinking")'
)
_ANALYSIS = '{{- "<|start|>assistant<|channel|>analysis<|message|>" + THOUGHT + "<|end|>" }}'
_OWN_ANALYSIS = _ANALYSIS.replace("THOUGHT", "message.thinking")
_ANY_ANALYSIS = _ANALYSIS.replace("THOUGHT", '(message.thinking or "")')
_FINAL = '{{- "<|start|>assistant<|channel|>final<|message|>" + message.content + "<|end|>" }}'
_OWN_REASONING = "message.get('reasoning_content')"

ONE_LINE = Patch(
    "add `and reasoning_content` to the last_query_index condition",
    "Steps of a tool chain that have no reasoning lose their empty block at once, not at the next "
    "question. That trades one large loss for a small one at each step; reasoning that is passed "
    "back is still stripped.",
    ((r"(loop\.index0 ?> ?\w{1,20}\.last_query_index)(?= ?-?%\})", r"\1 and reasoning_content"),),
)

# Earlier patches are preferred where two do the same.
PATCHES = [
    *(_keep_switch(name, json.dumps(value)) for name, value in KEEP_SWITCHES.items()),
    Patch(
        "write the block of every past reply in the model's own channel",
        f"{_KEEPS} {_KEEPS_EMPTY}",
        (
            (
                r"\{%- if thinking_text and [^%]{1,80} and message\.get\('tool_calls'\) -%\}"
                r"\s{0,80}\{\{-[^}]{1,80}\}\}",
                "{%- if role == 'model' and (thinking_text or enable_thinking or not "
                "continue_same_model_turn) -%}{{- past_block(thinking_text) -}}",
            ),
            (_code(" and not future_final_message.found"), ""),
            (_code("elif message.thinking %}", _OWN_ANALYSIS), f"else %}}{_ANY_ANALYSIS}"),
            (_code(_FINAL), _ANY_ANALYSIS + _FINAL),
        ),
    ),
    Patch(
        "write the think block of every past reply, not only of those after the last question",
        _KEEPS,
        (
            (_AFTER_LAST_QUESTION + r" and reasoning_content(?= ?-?%\})", "true"),
            (_AFTER_LAST_QUESTION, "true"),
        ),
    ),
    Patch(
        "keep the reasoning of past replies, from `reasoning_content` or from the reply's text",
        f"{_KEEPS} {_KEEPS_EMPTY}",
        (
            (
                r"\{%-? if '</think>' in content -?%\}\s{0,80}"
                r"\{%-? set content = content\.split\('</think>'\)\[-1\] -?%\}\s{0,80}"
                r"\{%-? endif (-?)%\}",
                r"{%- set content = past_turn(message) \1%}",
            ),
            (
                _code(
                    "{%- if not loop.last %}",
                    r"{%- set content = message.content.split('</think>')[-1].lstrip('\n') %}",
                    "{%- endif %}",
                ),
                "{%- set content = past_turn(message) %}",
            ),
        ),
    ),
    Patch(
        "write the think block of a tool call that has no text",
        _KEEPS,
        (
            (
                _code("{%- if message.content %}", r"{{- '\n' + content }}", "{%- endif %}"),
                # The call that follows starts with the block's last line break.
                r"{{- '\\n' + (content if message.content else content[:-1]) }}",
            ),
        ),
    ),
    Patch(
        "fill the block of past replies from `reasoning_content`",
        _KEEPS,
        (
            (
                _code("<think></think>{{render_content(message)}}"),
                f"{{{{ past_block({_OWN_REASONING}) }}}}{{{{render_content(message)}}}}",
            ),
            (
                r"(\{%- else -%\}\{\{'|<｜Assistant｜>)<think></think>'\}\}",
                rf"\1' ~ past_block({_OWN_REASONING})}}}}",
            ),
            (
                r"<\|START_RESPONSE\|>\{\{ ?message\.content ?\}\}",
                rf"<|START_THINKING|>{{{{ {_OWN_REASONING} or '' }}}}<|END_THINKING|>\g<0>",
            ),
            (
                r"\{%- if add_thoughts and [^%]{1,80} and loop\.last -%\}"
                r"\s{0,80}\{\{[^}]{1,80}\}\}",
                f"{{%- if add_thoughts -%}}{{{{ past_block({_OWN_REASONING}) }}}}",
            ),
        ),
    ),
    Patch(
        "write the block of a past reply also when it is empty",
        _KEEPS_EMPTY,
        (
            (_code("loop.last or (not loop.last and reasoning_content)"), "true"),
            (_code("(idx == messages|length - 1 or reasoning_text)"), "true"),
            (_code("is_after_last_user and thinking"), "true"),
            (_code(_ANY_REASONING), "true"),
            (
                _code('set content = "<think></think>" ~ content'),
                "set content = past_block('') ~ content",
            ),
            (
                r"\) and reasoning_content -%\}",
                ") and (reasoning_content or enable_thinking is not defined "
                "or enable_thinking) -%}",
            ),
            (
                r"if reasoning_content %\}(?=\s{0,80}\{\{- '<think>)",
                "if reasoning_content or enable_thinking %}",
            ),
        ),
    ),
    Patch(
        "write an empty block where a reply comes back without reasoning",
        _KEEPS_EMPTY,
        (
            (
                r"message\.reasoning_content is defined and message\.reasoning_content is string "
                r"and message\.reasoning_content \| trim \| length > 0"
                r"( %\}\s{0,80}\{\{[^}]{1,80})message\.reasoning_content",
                r"message.reasoning_content or thinking_budget != 0"
                r"\1(message.reasoning_content or '')",
            ),
        ),
    ),
]


@dataclass(frozen=True)
class Fix:
    """A patched template, with its checks. One that is stable comes back with no patches."""

    template: Template
    patches: tuple[Patch, ...]
    before: Report
    after: Report


def fix_template(template: Template) -> Fix:
    before = check_template(template)
    best = Fix(template, (), before, before)
    if before.stable:
        return best
    matching = [patch for patch in PATCHES if patch.apply(template.source) != template.source]
    # A patch may help only together with another, so start from all and take away.
    if matching and before.dialect.reasons:
        best = _attempt(template, before, matching) or best
        for patch in reversed(matching):
            rest = [other for other in best.patches or matching if other is not patch]
            fewer = _attempt(template, before, rest) if rest else None
            if fewer and len(fewer.after.drifting) <= len(best.after.drifting):
                best = fewer
    if len(best.after.drifting) >= len(before.drifting):
        causes = dict.fromkeys(outcome.drifts[0].miss.cause for outcome in before.drifting)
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
    """Apply the patches. None if the template then fails, or harms anything that worked."""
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
    return [template.render([user("Hello")], variables=variables) for variables in _MODES]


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
    quoted = {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}
    return re.sub("|".join(quoted), lambda name: quoted[name[0]], text)
