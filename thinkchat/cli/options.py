"""The options that mean the same wherever they apply, and what they add up to."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import click
import msgspec
from click.shell_completion import CompletionItem

from thinkchat.backends.remote import ROUTES
from thinkchat.cli.console import is_attended, note
from thinkchat.core.config import Config, load_config
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.settings import (
    MOST_ALTERNATIVES,
    SEEDS,
    CacheType,
    Sampling,
    Settings,
    Source,
    checked_markers,
    given,
    overlay,
    template_args_table,
    template_args_text,
)
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import user_path
from thinkchat.support.records import RecordError
from thinkchat.support.text import well_formed

if TYPE_CHECKING:
    from thinkchat.chat.workspace import Workspace
    from thinkchat.generate.presets import PresetLibrary
    from thinkchat.tools.toolbox import Toolbox

Command = TypeVar("Command", bound=Callable[..., Any])
_PREFILLS = "think", "close", "answer"


def group(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class _Terse(click.Option):
    """Keeps the bounds, which are only there to stop overflows, out of --help."""

    def get_help_extra(self, ctx: click.Context) -> Any:
        return {}


def _whole(name: str, low: int, high: int, text: str) -> Callable[[Any], Any]:
    return click.option(name, cls=_Terse, type=click.IntRange(low, high), metavar="N", help=text)


def _number(name: str, low: float, high: float, text: str) -> Callable[[Any], Any]:
    def refuse_nan(_context: object, _option: object, value: float | None) -> float | None:
        if value is not None and math.isnan(value):
            raise click.UsageError(f"{name} must be a number.")
        return value

    kind, metavar = click.FloatRange(low, high), "P" if high == 1 else "X"
    return click.option(name, type=kind, callback=refuse_nan, metavar=metavar, help=text)


def _starting(names: Iterable[str], typed: str) -> list[CompletionItem]:
    return [CompletionItem(name) for name in sorted(set(names)) if name.startswith(typed)]


def _names_or_files(names: Iterable[str], typed: str) -> list[CompletionItem]:
    """Completes a name or a path. A shell lists either, so a file wins, as when it is read."""
    if (matches := _starting(names, typed)) and not any(Path().glob(f"{typed}*")):
        return matches
    return [CompletionItem(typed, type="file")]


def _complete_presets(_context: object, _option: object, typed: str) -> list[CompletionItem]:
    from thinkchat.generate.presets import PresetLibrary

    return _starting(PresetLibrary().presets, typed)


def _complete_profiles(_context: object, _option: object, typed: str) -> list[CompletionItem]:
    try:
        return _starting(load_config().profiles, typed)
    except ThinkchatError:  # The command itself will say what is wrong.
        return []


def _complete_models(_context: object, _option: object, typed: str) -> list[CompletionItem]:
    from thinkchat.models.catalogue import installed

    repos = [model.repo for model in installed()]
    return _names_or_files(repos + [repo.rpartition("/")[2] for repo in repos], typed)


def complete_cases(_context: object, _option: object, typed: str) -> list[CompletionItem]:
    from thinkchat.lab.cases import named_sets

    return _names_or_files(named_sets(), typed)


def _markers(_context: object, _option: object, pair: tuple[str, str] | None) -> object:
    if pair and pair[1].startswith("--") and pair[1][2:3].isalpha():
        raise click.BadParameter("it takes two markers, the opening and the closing one.")
    try:
        return pair and checked_markers([well_formed(marker) for marker in pair])
    except RecordError:
        raise click.BadParameter("a marker cannot be blank.") from None


def _template_args(_context: object, _option: object, pairs: tuple[str, ...]) -> str | None:
    arguments = {}
    for pair in pairs:
        key, sign, text = well_formed(pair).partition("=")
        if not (sign and key.strip()):
            raise click.BadParameter("it takes KEY=VALUE, such as reasoning_effort=high.")
        if text.lower() in ("true", "false"):  # As text, Python's False would count as true.
            text = text.lower()
        try:
            arguments[key.strip()] = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            arguments[key.strip()] = text
    return template_args_text(arguments)


def _words(_context: object, _option: object, words: tuple[str, ...]) -> tuple[str, ...]:
    if not all(map(str.strip, words)):
        raise click.BadParameter("a word cannot be blank.")
    return tuple(map(well_formed, words))


_MOST = 2**31 - 1
dialect = group(
    click.option("--markers", nargs=2, callback=_markers, metavar="OPEN CLOSE",
                 help="What opens and closes the reasoning, where the template does not say."),
    click.option("--template-arg", "template_args", multiple=True, callback=_template_args,
                 metavar="KEY=VALUE", help="A variable for the template: JSON, or else text."),
)  # fmt: skip
backend = group(
    click.option("--model", "-m", shell_complete=_complete_models,
                 help="A GGUF path, a pulled model's name or a server's model."),
    click.option("--url", help="Use the OpenAI-compatible server at this base URL."),
    click.option("--profile", shell_complete=_complete_profiles,
                 help="Use a server from the config file."),
    click.option("--template", type=click.Path(), metavar="FILE", help="Use this chat template."),
    dialect,
    click.option("--route", type=click.Choice(ROUTES), help="How a prefill reaches the server."),
    _whole("--ctx", 16, _MOST, "Context size in tokens."),
    click.option("--kv-cache", type=click.Choice(get_args(CacheType)), help="The cache's type."),
    _whole("--gpu-layers", -1, 100_000, "Layers on the GPU; by default, all that fit."),
    click.option("--draft", metavar="auto|off|FILE", shell_complete=_complete_models,
                 help="Guess tokens ahead, to write faster. FILE is a small model that guesses."),
    _whole("--threads", 1, 512, "CPU threads."),
)  # fmt: skip
prefill = group(
    click.option("--preset", "-p", multiple=True, shell_complete=_complete_presets, metavar="NAME",
                 help="A named prefill, such as skip; `off` leaves out the config's default."),
    click.option("--field", multiple=True, metavar="NAME=TEXT", help="Fill a preset's {{NAME}}."),
    click.option("--think", metavar="TEXT", help="The start of the reasoning."),
    click.option("--close", is_flag=True, help="Close the reasoning: the model answers at once."),
    click.option("--answer", metavar="TEXT", help="The start of the answer; implies --close."),
    _whole("--budget", 0, _MOST, "Wrap the reasoning up after this many tokens."),
    click.option("--avoid", multiple=True, callback=_words, metavar="WORD",
                 help="Keep this word out of the reasoning."),
    _number("--exit-when-sure", 0, 1, "End the reasoning when a probe's confidence reaches P."),
)  # fmt: skip
sampling = group(
    _number("--temperature", 0, 100, "0 is greedy."),
    _number("--top-p", 0, 1, "Keep the likeliest tokens that add up to P; 1 is off."),
    _whole("--top-k", 0, _MOST, "Keep the N likeliest tokens; 0 is off."),
    _number("--min-p", 0, 1, "Keep tokens at least P times as likely as the best; 0 is off."),
    _number("--repeat-penalty", 0.01, 100, "Scale recent tokens down; 1 is off."),
    _number("--presence-penalty", -2, 2, "Lower each token that has appeared; 0 is off."),
    _number("--frequency-penalty", -2, 2, "Lower a token for each time it appeared; 0 is off."),
    _whole("--seed", 0, SEEDS - 1, "Makes sampling repeatable."),
    _whole("--max-tokens", 1, _MOST, "The most tokens that a reply may have."),
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
history = click.option(
    "--history",
    type=click.Choice(["template", "exact"]),
    help="Past turns as the template writes them, or as they were generated.",
)
chat = group(
    click.option("--system", metavar="TEXT", help="The system prompt."),
    history,
    sampling,
    click.option("--probes", is_flag=True, help="Show what the model would answer as it thinks."),
    _whole("--logprobs", 0, MOST_ALTERNATIVES, "Keep each token's probability and N alternatives."),
    click.option("--no-warm-up", is_flag=True, help="Do not read prompts ahead."),
)  # fmt: skip
files = click.option("--file", "-f", "files", multiple=True, type=click.Path(readable=False),
                     help="Attach a file, a folder or a glob, as @ does in the chat.")  # fmt: skip
tools = group(
    click.option("--mcp", multiple=True, type=click.Path(), metavar="FILE",
                 help="Offer the tools of the servers in this mcpServers file."),
    click.option("--allow-tool", multiple=True, metavar="NAME", help="Run this tool unasked."),
)  # fmt: skip
resuming = group(
    click.option(
        "--continue", "-c", "resume", is_flag=True, help="Take up the latest conversation."
    ),
    click.option("--conversation", metavar="ID", help="Take up this one; `history` lists the ids."),
)


def is_given(value: object) -> bool:
    return value is not None and value is not False and value != ()


def open_library() -> "PresetLibrary":
    """The presets, with a note for each file that could not be read."""
    from thinkchat.generate.presets import PresetLibrary

    library = PresetLibrary()
    for problem in library.problems:
        note(problem)
    return library


class Choices:
    """The options as given, laid over the config file."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values: dict[str, Any] = {
            name: well_formed(value) if name in ("think", "answer", "system") else value
            for name, value in values.items()
            if is_given(value)
        }
        self.sampling = Sampling(*map(self._values.get, Sampling.__struct_fields__))
        self.resumes = bool({"resume", "conversation"} & self._values.keys())
        self._source = Source(*map(self._values.get, Source.__struct_fields__))

    @cached_property
    def config(self) -> Config:
        config = load_config().replace(preset="") if self._is_off else load_config()
        config = config.replace(snapshot_mb=0) if "no_save" in self._values else config
        return config.replace(warm_up=False) if "no_warm_up" in self._values else config

    @cached_property
    def library(self) -> "PresetLibrary":
        return open_library()

    @property
    def _is_off(self) -> bool:
        return self._values.get("preset") == ("off",) and "off" not in self.library.presets

    @property
    def fields(self) -> dict[str, str]:
        pairs = [well_formed(field).partition("=") for field in self._values.get("field", ())]
        if not all(sign for _, sign, _ in pairs):
            raise click.UsageError("--field takes NAME=TEXT.")
        return {name: text for name, _, text in pairs}

    @cached_property
    def defaults(self) -> Settings:
        config = self.config
        settings = Settings(config.system, config.history, config.sampling, config.source)
        settings = settings.replace(probes=config.probes, logprobs=config.logprobs)
        return self._over(settings, stored=False)

    def _over(self, settings: Settings, stored: bool) -> Settings:
        """The options over these settings, which are a conversation's if `stored`."""
        source, notice = _source_over(settings.source, self._source, stored)
        if notice and stored == self.resumes:
            note(notice)
        return settings.replace(
            system=self._values.get("system", settings.system),
            history=self._values.get("history", settings.history),
            sampling=overlay(settings.sampling, self.sampling),
            source=source,
            probes=self._values.get("probes", settings.probes),
            logprobs=self._values.get("logprobs", settings.logprobs),
        )

    def workspace(self, keep_settings: bool = True) -> "Workspace":
        """A workspace with the named conversation open, and the options over its settings."""
        from thinkchat.chat.workspace import Workspace, open_store
        from thinkchat.store.conversations import Store

        if self._values.get("conversation") == "":
            raise click.UsageError("--conversation needs an id. `thinkchat history` lists them.")
        toolbox, lasting = self._toolbox(), "no_save" not in self._values
        store = open_store() if lasting else Store(lasting=False)
        workspace = Workspace(store, self.config, self.defaults, toolbox)
        if self.resumes:
            wanted = self._values.get("conversation")
            workspace.open(store.find(wanted) if lasting else store.copy_branch(wanted))
            session = workspace.current
            if (settings := self._over(session.settings, stored=True)) != session.settings:
                if keep_settings:
                    workspace.configure(settings)
                session.conversation = session.conversation.replace(
                    settings=settings, imported=False
                )
        return workspace

    def _toolbox(self) -> "Toolbox":
        from thinkchat.tools.config import read_servers
        from thinkchat.tools.toolbox import Toolbox

        paths = dict.fromkeys(map(user_path, self._values.get("mcp", ())))
        entries = [entry for path in paths for entry in read_servers(path)]
        if paths and not entries:
            raise ThinkchatError("The files of --mcp name no server that is enabled.")
        return Toolbox(entries, self._values.get("allow_tool", ()), is_attended())

    def presets(self, fill: bool = True) -> list[Preset]:
        """One for each --preset, changed by the other prefill options; or those alone."""
        names = dict.fromkeys(() if self._is_off else self._values.get("preset", ()))
        if not names:
            typed = {*_PREFILLS, "budget", "exit_when_sure", "avoid"} & self._values.keys()
            return [self._adjusted(Preset())] if typed else []
        return [self._finished(self.library.get(name), fill) for name in names]

    def preset(self, fill: bool = True, default: bool = False) -> Preset:
        """With `default`, the config's preset stands in where the options give no prefill."""
        if default and self.config.preset and not {"preset", *_PREFILLS} & self._values.keys():
            return self._finished(self.library.default(self.config), fill)
        presets = self.presets(fill)
        if len(presets) > 1:
            raise click.UsageError("Only `compare` and `tune` take more than one --preset.")
        return presets[0] if presets else Preset()

    def _finished(self, preset: Preset, fill: bool) -> Preset:
        return self._adjusted(preset.filled(self.fields) if fill or self.fields else preset)

    def _adjusted(self, preset: Preset) -> Preset:
        from thinkchat.prompt.dialect import read_tags

        values, own = self._values, preset.prefill
        typed = Prefill(
            values.get("think", own.reasoning),
            values.get("close", own.closed),
            values.get("answer", own.answer),
        )
        return preset.replace(
            prefill=read_tags(typed) if typed != own else own,
            budget=values.get("budget", preset.budget),
            exit_when_sure=values.get("exit_when_sure", preset.exit_when_sure),
            avoid=tuple(dict.fromkeys((*preset.avoid, *values.get("avoid", ())))),
            # Sampling options go into the settings, which the preset must then not override.
            sampling=preset.sampling.replace(
                **dict.fromkeys(values.keys() & given(preset.sampling))
            ),
        )


def _source_over(base: Source, named: Source, stored: bool) -> tuple[Source, str | None]:
    """The options' source over a base, and a notice if that leaves the last model's values behind.

    `stored`: `base` is a conversation's. A config may name no model, and still hold its markers.
    """
    is_file = bool(named.model and named.model.lower().endswith(".gguf"))
    is_file = is_file and user_path(named.model or "").exists()
    elsewhere = named.remote and (named.url, named.profile) != (base.url, base.profile)
    elsewhere = elsewhere or (is_file and base.remote and not named.remote)
    kept = Source(gpu_layers=base.gpu_layers, threads=base.threads) if elsewhere else base
    notice = None
    if base.model_specific and (elsewhere or _names_another(base, named.model)):
        ownerless = not (base.model or (elsewhere if base.remote else stored))
        values = {name: getattr(base, name) for name in base.model_specific}
        kept = kept.replace(**values) if ownerless else kept.for_another_model()
        replaced = set(named.model_specific) - {"template_args"}
        if names := ", ".join(name for name in values if name not in replaced):
            whose = "the conversation" if stored else "config.toml"
            notice = (
                f"Using {names} from {whose}, which names no model."
                if ownerless
                else f"Not using {names} from {whose}: this is another model."
            )
    arguments = template_args_text(template_args_table(kept.template_args, named.template_args))
    return _anchored(overlay(kept, named).replace(template_args=arguments)), notice


def _names_another(base: Source, model: str | None) -> bool:
    if model in (None, base.model):
        return False
    return base.remote or _file_of(model) != _file_of(base.model)


def _file_of(model: str | None) -> Path | str | None:
    from thinkchat.models import catalogue

    try:
        path = catalogue.resolve(model) if model else catalogue.default_installed()
    except ThinkchatError:
        return model  # Loading it names the cause.
    return path and path.resolve()


def _anchored(source: Source) -> Source:
    """With absolute paths, as a conversation may be continued from another working directory."""
    if source.template:
        source = source.replace(template=str(user_path(source.template).absolute()))
    if source.model and not source.remote and Path(source.model).is_file():
        source = source.replace(model=str(Path(source.model).absolute()))
    if source.draft_model and Path(source.draft_model).is_file():
        source = source.replace(draft=str(Path(source.draft_model).absolute()))
    return source
