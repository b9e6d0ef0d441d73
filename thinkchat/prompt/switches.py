"""Listing the variables that a template's conditions hang on. It runs in the sandbox."""

from collections import defaultdict

from jinja2 import nodes

Switch = tuple[str, str | bool]

_GIVEN = {"messages", "add_generation_prompt", "bos_token", "eos_token", "pad_token", "tools"}
_PREFERRED = ("high", "medium", "enabled", "on")


def find_switches(tree: nodes.Template) -> list[Switch]:
    """Each with the values that it is compared with, and then with true and false."""
    values: defaultdict[str, list[str]] = defaultdict(list)
    tests = [each.test for each in tree.find_all(nodes.If)]
    tests += [each.test for each in tree.find_all(nodes.CondExpr)]
    for test in tests:
        for name in _names(test):
            values.setdefault(name, [])
    for comparison in tree.find_all(nodes.Compare):
        constants = (each.value for each in comparison.find_all(nodes.Const))
        texts = [each for each in constants if isinstance(each, str) and each]
        for name in _names(comparison):
            values[name] += texts
    for copy in reversed(list(tree.find_all(nodes.Assign))):  # As in: set level = effort or "low"
        if isinstance(copy.target, nodes.Name) and copy.target.name in values:
            for name in set(_names(copy.node)) - {copy.target.name}:
                values[name] += values[copy.target.name]
    local = {name for loop in tree.find_all(nodes.For) for name in _names(loop.target)}
    local |= {each.name for each in tree.find_all(nodes.Name) if each.ctx == "param"}
    return [
        (name, value)
        for name in sorted(values.keys() - _GIVEN - local)
        for value in _in_order(values[name])
    ]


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
