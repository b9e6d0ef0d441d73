"""Themes: one TOML file each, the user's in the same format as ours."""

from pathlib import Path

from textual.color import Color, ColorParseError
from textual.theme import Theme

from thinkchat.core.config import folder
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, parse_toml, read_text, toml_files
from thinkchat.support.records import Record
from thinkchat.support.text import visible

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the themes inside the package; a checkout keeps them beside it.
BUILT_IN = _PACKAGE / "themes" if (_PACKAGE / "themes").is_dir() else _PACKAGE.parent / "themes"
_OWN = ("muted", "prefill", "reasoning", "cached", "evaluated")


class Colours(Record, frozen=True):
    background: str
    surface: str
    panel: str
    foreground: str
    muted: str
    primary: str
    accent: str
    success: str
    warning: str
    error: str
    prefill: str
    reasoning: str
    cached: str
    evaluated: str
    dark: bool = True

    def colours(self) -> dict[str, str]:
        return {name: value for name, value in records.dump(self).items() if name != "dark"}

    def tint(self, name: str) -> str:
        """The colour on a faint ground of itself, as a Rich style."""
        return f"{getattr(self, name)} on {self.ground(name, 0.14)}"

    def ground(self, name: str, share: float) -> str:
        return Color.parse(self.background).blend(Color.parse(getattr(self, name)), share).hex6

    def as_theme(self, name: str) -> Theme:
        colours = self.colours()
        variables = {key: colours.pop(key) for key in _OWN}
        return Theme(name, dark=self.dark, variables=variables, secondary=self.accent, **colours)  # type: ignore[arg-type]


def read_theme(path: Path) -> Colours:
    text = read_text(path, MB)
    try:
        scheme = records.load(Colours, parse_toml(text, str(path)))
        colours = {key: _colour(key, value) for key, value in scheme.colours().items()}
    except records.RecordError as error:
        raise error.in_file(path, text) from None
    return Colours(dark=scheme.dark, **colours)


def _colour(key: str, value: str) -> str:
    try:
        return Color.parse(value.strip().lower()).hex6
    except (ColorParseError, ValueError):
        problem = f'must be a colour such as "#8ea2ff", not {value!r}'
        raise records.RecordError(problem, key) from None


def load_themes() -> tuple[dict[str, Colours], list[str]]:
    """The themes by name, and a message for each file that could not be read."""
    schemes, problems = {}, []
    for path in toml_files(BUILT_IN) + toml_files(folder("config") / "themes"):
        try:
            schemes[visible(path.stem)] = read_theme(path)
        except ThinkchatError as error:
            problems.append(str(error))
    return schemes, problems
