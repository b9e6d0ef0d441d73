"""Laying the options that name a model over the config's source, or a conversation's."""

from pathlib import Path

from thinkchat.errors import ThinkchatError
from thinkchat.files import user_path
from thinkchat.settings import Source, overlay, template_args_table, template_args_text


def source_over(base: Source, named: Source, stored: bool) -> tuple[Source, str | None]:
    """Naming another model leaves behind what belonged to the last one. Also gives a notice.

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
    """A conversation may be continued from another working directory."""
    if source.template:
        source = source.replace(template=str(user_path(source.template).absolute()))
    if source.model and not source.remote and Path(source.model).is_file():
        source = source.replace(model=str(Path(source.model).absolute()))
    return source
