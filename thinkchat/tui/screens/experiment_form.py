"""The forms that start an experiment."""

from thinkchat.errors import ThinkchatError
from thinkchat.generate.library import Library
from thinkchat.lab.experiment import ExperimentKind, Origin, Plan
from thinkchat.lab.planning import DEPTH, Planner, read_budgets
from thinkchat.lab.runner import MOST_AT_ONCE
from thinkchat.settings import Settings
from thinkchat.tui.screens.form import Field, Form, number, shown

TITLES: dict[ExperimentKind, str] = {
    "tune": "Tune: find the best prefill",
    "budgets": "Budgets: accuracy against thinking",
    "lock-in": "Lock-in: recovery from flawed steps",
    "compare": "Compare: baseline against presets",
}
_ORIGINS: dict[str, Origin | None] = {
    "as the cases allow": None,
    "the worked solution": "solution",
    "the model's thought": "thought",
}
_OWN_FIELDS: dict[ExperimentKind, list[Field]] = {
    "tune": [Field("presets", "Presets", "", "all; or some names, with commas")],
    "budgets": [Field("budgets", "Budgets", "0,64,256,1024,none")],
    "lock-in": [
        Field("origin", "Put the flaw in", next(iter(_ORIGINS)), choices=tuple(_ORIGINS)),
        Field("depth", "Steps past the flaw", "", str(DEPTH)),
    ],
    "compare": [Field("presets", "Presets", "skip", "names, with commas")],
}


def experiment_form(
    kind: ExperimentKind, settings: Settings, library: Library, cases: str = ""
) -> Form[tuple[Plan, int | None]]:
    """Gives the plan, and the number of runs at once."""
    fields = [
        Field("cases", "Cases", cases, "a file, or coding or word-problems"),
        *_OWN_FIELDS[kind],
        Field("limit", "Only the first", "", "all cases"),
        Field("repeats", "Seeds for each", "", "1"),
        Field("max_tokens", "Token limit", shown(settings.sampling.max_tokens), "none"),
        Field("parallel", "Runs at once", "", "what fits the device"),
    ]

    def accept(values: dict[str, str]) -> tuple[Plan, int | None]:
        def whole(key: str, low: int = 1, high: int = 2**30) -> int | None:
            value = number(values[key])
            if value is None or (isinstance(value, int) and low <= value <= high):
                return value
            label = next(field.label for field in fields if field.key == key)
            raise ThinkchatError(f"{label}: give a whole number from {low} to {high:,}.")

        if not (name := values["cases"].strip()):
            raise ThinkchatError("Name a case file, or a built-in set.")
        sampling = settings.sampling.replace(max_tokens=whole("max_tokens"))
        today = settings.replace(sampling=sampling, day=Settings().day)
        planner = Planner(name, today, whole("limit"), whole("repeats", high=1000) or 1)
        names = dict.fromkeys(filter(None, map(str.strip, values.get("presets", "").split(","))))
        presets = [library.get(preset) for preset in names]
        if blank := next((preset for preset in presets if preset.blanks), None):
            raise ThinkchatError(f"{blank.name} has fields to fill in. Save a filled copy of it.")
        if kind == "tune":
            plan = planner.tune(library, presets)
        elif kind == "budgets":
            plan = planner.budgets(read_budgets(values["budgets"]))
        elif kind == "lock-in":
            plan = planner.lock_in(_ORIGINS[values["origin"]], whole("depth", 0, 100))
        else:
            plan = planner.compare(presets or [library.get("skip")])
        return plan, whole("parallel", high=MOST_AT_ONCE)

    return Form(TITLES[kind], fields, accept, "Start")
