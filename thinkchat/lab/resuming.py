"""Finding the experiment that a command goes on with, unless the model behind it has changed."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from thinkchat.backends.protocol import Capabilities
from thinkchat.config import Config
from thinkchat.errors import ThinkchatError
from thinkchat.files import MB, read_text
from thinkchat.lab.experiment import (
    Basis,
    Experiment,
    Plan,
    open_experiment,
    read_plan,
    saved_experiments,
)
from thinkchat.lab.kinds import agenda_of
from thinkchat.prompt.template import fingerprint
from thinkchat.settings import Source

_SAMPLES = 64  # Megabytes of a model's file that are read, evenly spread.
_NAMES = {"weights": "model's file", "template": "chat template", "server": "server"}


def _weights(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(MB, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(MB))
    return digest.hexdigest()[:12]


def basis_of(source: Source, config: Config, capabilities: Capabilities) -> Basis:
    """Blocks while it reads the model's file."""
    template = capabilities.builder.template.fingerprint if capabilities.builder else None
    if not source.remote:
        from thinkchat.backends.embedded import model_path

        return Basis(_weights(model_path(source)), template)
    from thinkchat.backends.remote.endpoint import resolve

    endpoint = resolve(source, config)
    profile = endpoint.profile
    if profile.template and not template:  # A server that has yet to load its model.
        template = fingerprint(read_text(Path(profile.template), MB))
    server = [str(endpoint.url), profile.route, profile.extra_body]
    return Basis(None, template, fingerprint(json.dumps(server, sort_keys=True, default=str)))


def changes(then: Plan, now: Plan) -> str:
    """What differs behind the same settings, in words; empty if nothing does."""
    names = [_NAMES[name] for name in then.fingerprints.changes(now.fingerprints)]
    return " and the ".join(names or ["model"] * (then.model != now.model))


def _same_designs(plan: Plan, note: Callable[[str], None]) -> Iterator[tuple[Path, Plan]]:
    design = plan.design
    for path in saved_experiments():
        try:
            if f"-{plan.kind}" in path.name and (stored := read_plan(path)).design == design:
                yield path, stored
        except ThinkchatError as error:
            note(str(error))


def start_or_resume(
    plan: Plan, note: Callable[[str], None], fresh: bool = False, even_finished: bool = False
) -> Experiment:
    """Blocks. A finished experiment is run again, unless `even_finished` asks for it."""
    changed = ""
    for path, stored in () if fresh else _same_designs(plan, note):
        experiment = open_experiment(path)
        finished = agenda_of(experiment).finished
        if difference := changes(stored, plan):
            changed = changed or ("" if finished else difference)
        elif even_finished or not finished:
            return experiment
        else:
            break
    if changed:
        note(f"The {changed} changed since the unfinished run, so this is a new one.")
    return Experiment.create(plan)
