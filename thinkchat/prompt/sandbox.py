"""The child process that renders chat templates, with the environment that their makers assume."""

import contextlib
import json
import resource
import signal
from collections import defaultdict
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from thinkchat.support.child import Json, Parent

Switch = tuple[str, str | bool]

_GIVEN = {"messages", "add_generation_prompt", "bos_token", "eos_token", "pad_token", "tools"}
_PREFERRED = ("high", "medium", "enabled", "on")
MEMORY_LIMIT = 512 * 2**20
OUTPUT_LIMIT = 32_000_000


class _Generation(Extension):
    """Training code uses this tag to find replies; a prompt only needs its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Compiler(CodeGenerator):
    """Allows `set message.content = …`, as llama.cpp's Jinja does."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        super().visit_Template(node, frame)
        # The generated code uses this name only to check the target of such an assignment.
        self.writeline("Namespace = (Namespace, dict)")


def _to_json(value: Any, ensure_ascii: bool = False, *layout: Any, **options: Any) -> str:
    """The arguments are those of transformers' filter, and not of Jinja's."""
    options |= zip(("indent", "separators", "sort_keys"), layout, strict=False)
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _reject(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


# Not the immutable sandbox: some templates change their messages, and the data here is a copy.
_environment = SandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
)
_environment.code_generator_class = _Compiler
_environment.filters.update(tojson=_to_json, from_json=json.loads)
_environment.globals.update(raise_exception=_reject, functions="[]")
_compile = lru_cache(maxsize=8)(_environment.from_string)


def find_switches(tree: nodes.Template) -> list[Switch]:
    """The variables that are tested, with the values they are compared with, true and false."""
    tests = [branch.test for branch in tree.find_all(nodes.If)]
    tests += [branch.test for branch in tree.find_all(nodes.CondExpr)]
    values = defaultdict[str, list[str]](
        list, {name: [] for test in tests for name in _names(test)}
    )
    for comparison in tree.find_all(nodes.Compare):
        constants = (constant.value for constant in comparison.find_all(nodes.Const))
        texts = [text for text in constants if isinstance(text, str) and text]
        for name in _names(comparison):
            values[name] += texts
    for copy in reversed(list(tree.find_all(nodes.Assign))):  # As in: set level = effort or "low"
        if isinstance(copy.target, nodes.Name) and copy.target.name in values:
            for name in set(_names(copy.node)) - {copy.target.name}:
                values[name] += values[copy.target.name]
    local = {name for loop in tree.find_all(nodes.For) for name in _names(loop.target)}
    local |= {node.name for node in tree.find_all(nodes.Name) if node.ctx == "param"}
    names = sorted(values.keys() - _GIVEN - local)
    return [(name, value) for name in names for value in _in_order(values[name])]


def _in_order(texts: list[str]) -> list[str | bool]:
    preferred = [text for text in _PREFERRED if text in texts]
    return list(dict.fromkeys([*preferred, *texts, True, False]))


def _names(node: nodes.Node) -> list[str]:
    """Those that are used whole, and not for an attribute or an item."""
    if isinstance(node, nodes.Name):
        return [node.name]
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        return _names(node.node.node)  # A method, such as lower().
    if isinstance(node, nodes.Getattr | nodes.Getitem | nodes.Call):
        return []
    return [name for child in node.iter_child_nodes() for name in _names(child)]


def _run(job: Json) -> Json:
    try:
        if "variables" not in job:
            return {"switches": find_switches(_environment.parse(job["source"]))}
        day = datetime.fromisoformat(job["day"])
        clock = {"strftime_now": day.strftime, "datetime": day.strftime("%b %d %Y")}
        text = _compile(job["source"]).render(clock | job["variables"])
        if len(text) > OUTPUT_LIMIT:
            return {"limit": f"writes more than {OUTPUT_LIMIT:,} characters"}
    except MemoryError:
        return {"limit": f"needs more than {MEMORY_LIMIT // 2**20} MiB of memory"}
    except (RecursionError, SyntaxError):  # Python's own, on the code that Jinja generates.
        return {"limit": "is nested too deeply"}
    except jinja2.TemplateSyntaxError as error:
        return {"limit": f"has a syntax error on line {error.lineno}: {error.message}"}
    except Exception as error:  # A stranger's template can raise anything.
        return {"error": str(error)[:400] or type(error).__name__}
    return {"text": text}


def main() -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    parent = Parent()
    for job in parent:
        # The signal's default action ends the process, even inside one long native operation.
        signal.alarm(job["seconds"])
        result = _run(job)
        signal.alarm(0)
        parent.send(result)
