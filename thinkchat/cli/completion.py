"""What the shell offers for an option's value."""

from collections.abc import Iterable
from pathlib import Path

from click.shell_completion import CompletionItem

from thinkchat.config import load_config
from thinkchat.errors import ThinkchatError


def _starting(names: Iterable[str], typed: str) -> list[CompletionItem]:
    return [CompletionItem(name) for name in sorted(set(names)) if name.startswith(typed)]


def _names_or_files(names: Iterable[str], typed: str) -> list[CompletionItem]:
    """A shell lists either, so a file wins, as it does when the option is read."""
    if (matches := _starting(names, typed)) and not any(Path().glob(f"{typed}*")):
        return matches
    return [CompletionItem(typed, type="file")]


def presets(_context: object, _option: object, typed: str) -> list[CompletionItem]:
    from thinkchat.generate.library import Library

    return _starting(Library().presets, typed)


def profiles(_context: object, _option: object, typed: str) -> list[CompletionItem]:
    try:
        return _starting(load_config().profiles, typed)
    except ThinkchatError:  # The command itself will say what is wrong.
        return []


def models(_context: object, _option: object, typed: str) -> list[CompletionItem]:
    from thinkchat.models.catalogue import installed

    repos = [model.repo for model in installed()]
    return _names_or_files(repos + [repo.rpartition("/")[2] for repo in repos], typed)


def cases(_context: object, _option: object, typed: str) -> list[CompletionItem]:
    from thinkchat.lab.cases import BUILT_IN

    return _names_or_files((each.stem for each in BUILT_IN.iterdir()), typed)
