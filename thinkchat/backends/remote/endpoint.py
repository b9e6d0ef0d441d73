"""Which server the user named, what may be sent to it, and hiding its secrets."""

import base64
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import httpx

from thinkchat.backends.remote import ROUTES
from thinkchat.core.config import Config, Profile, config_path
from thinkchat.core.settings import Source, template_args_table, template_args_text
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import user_path
from thinkchat.support.network import Proxy, is_loopback, proxy_for
from thinkchat.support.records import Record

HIDDEN = "[hidden]"
SECRET_NAME = r"key|token|secret|password|auth|sig"

_SHORTEST = 4  # Anything shorter is a placeholder, and hiding it would garble messages.
_PIECE = 8  # So many characters in a row are hidden, even without the rest.
_ESCAPE = r"%(?:25)?[0-9a-fA-F]{2}|\\{1,4}u[0-9a-fA-F]{4}|&#?\w{2,6};| (?=\w)"
_WORDS = r"[A-Z]?[a-z -]+"
KEY_VARIABLE = "THINKCHAT_API_KEY"
_KEY_IN_QUERY = re.compile(rf"[?&][^=&]*({SECRET_NAME})[^=&]*=", re.I)
_ROUTE_ENDING = re.compile(r"/(chat/completions|completions|models)$")
_VARIABLE_NAME = r"[A-Z_]+|[a-z_]+|[A-Z][A-Z0-9]{0,15}(_[A-Z0-9]{1,15})+"
_VERSION = re.compile(r"/v\d")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Endpoint(Record, frozen=True):
    """Where requests go. `profile` has the source's overrides; /models hangs from `api`."""

    profile: Profile
    url: httpx.URL
    api: str
    key_remedy: str
    headers: dict[str, str]
    notices: tuple[str, ...] = ()
    proxy: Proxy | None = None

    def __repr__(self) -> str:
        return f"Endpoint({self.host!r})"  # The headers hold the key.

    @property
    def host(self) -> str:
        return self.url.netloc.decode()

    @property
    def root(self) -> str:
        """The path that a server's own routes, such as /props, hang from."""
        return self.api.removesuffix("/v1")

    @property
    def template_source(self) -> Source:
        """What the user said about the template, for `Template.configured`."""
        return Source(markers=self.profile.markers, template_args=self.profile.template_args)

    def scrub(self, text: str) -> str:
        """Hide the key, and whatever else that is sent may be one."""
        secrets = [*header_secrets(self.headers), *body_secrets(self.profile.extra_body)]
        return hide(text, [*secrets, *(self.proxy.secrets if self.proxy else ())])


def parse_url(text: str) -> httpx.URL:
    """No message quotes the text, which may hold a password."""
    text = text.strip()
    if "@" in text.split("://")[-1].partition("/")[0] or _KEY_IN_QUERY.search(text):
        raise ThinkchatError(
            "The URL holds credentials, and URLs are stored with conversations. Leave them out, "
            f"and put the key in {KEY_VARIABLE} or in a profile's api_key_env or headers."
        )
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if ":" not in text.partition("/")[0] and not is_loopback(url.host):  # No scheme or port.
            url = url.copy_with(scheme="https")
        plausible = re.fullmatch(r"[\w.:-]+", url.host) and 0 <= (url.port or 0) < 2**16
        if url.scheme in ("http", "https") and plausible:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise ThinkchatError("The server's URL is not valid. It should look like http://HOST:PORT/v1.")


def resolve(source: Source, config: Config) -> Endpoint:
    profile = _named_profile(source, config)
    url = parse_url(source.url or profile.url)
    headers: dict[str, str] = {}
    notices = []
    if not source.profile:
        headers, remedy = _bearer(KEY_VARIABLE), f"Set {KEY_VARIABLE} to a valid key."
    elif _origin(url) == _origin(parse_url(profile.url)):
        headers = _profile_headers(source.profile, profile)
        remedy = (
            f"Check the key in {profile.api_key_env}."
            if profile.api_key_env
            else f"Name the variable that holds the key as api_key_env in {config_path()}."
        )
    else:
        remedy = f"The key and headers of profile {source.profile} go only to its own server."
        fields = without_secrets(profile.extra_body)
        if profile.api_key_env or profile.headers or fields != profile.extra_body:
            notices.append(remedy)
        profile = profile.replace(extra_body=fields)
    arguments = template_args_table(profile.template_args, source.template_args)
    template = profile.template and str(config_path().parent / user_path(profile.template))
    profile = profile.replace(
        model=source.model or profile.model,
        template=source.template or template,
        route=source.route or profile.route or "auto",
        ctx=source.ctx or profile.ctx,
        markers=source.markers or profile.markers,
        template_args=template_args_text(arguments),
    )
    if profile.route not in ROUTES:
        raise ThinkchatError(f"There is no route {profile.route}. Choose {', '.join(ROUTES)}.")
    path = _ROUTE_ENDING.sub("", url.path.rstrip("/"))
    api = path if _VERSION.search(path) else path + "/v1"
    return Endpoint(profile, url, api, remedy, headers, tuple(notices), proxy_for(str(url)))


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _named_profile(source: Source, config: Config) -> Profile:
    if not source.profile:
        return Profile(source.url or "")
    if source.profile not in config.profiles:
        known = f" It has: {', '.join(config.profiles)}." if config.profiles else ""
        raise ThinkchatError(f"There is no profile {source.profile} in {config_path()}.{known}")
    return config.profiles[source.profile]


def _bearer(variable: str) -> dict[str, str]:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ThinkchatError(f"The key in {variable} holds characters that HTTP cannot carry.")
    return {"authorization": f"Bearer {key}"} if key else {}


def _profile_headers(name: str, profile: Profile) -> dict[str, str]:
    headers = _bearer(profile.api_key_env) if profile.api_key_env else {}
    if profile.api_key_env and not headers:
        # People paste the key itself here, so quote only what looks like a variable's name.
        plain = re.fullmatch(_VARIABLE_NAME, profile.api_key_env)
        variable = profile.api_key_env if plain else "the variable that api_key_env names"
        raise ThinkchatError(f"Profile {name} takes its key from {variable}, which is not set.")
    for header, value in profile.headers.items():
        if not (_HEADER_NAME.fullmatch(header) and value.isascii() and value.isprintable()):
            raise ThinkchatError(f"A header of profile {name} holds characters HTTP cannot carry.")
        headers[header.lower()] = value.strip()
    return headers


def header_secrets(headers: Mapping[str, str]) -> Iterator[str]:
    """Any header may hold one. The scheme before it, such as Bearer, is none."""
    for value in headers.values():
        scheme, _, rest = value.partition(" ")
        yield rest.strip() if rest and scheme.isalpha() else value
        if scheme.lower() == "basic":
            with suppress(ValueError):
                yield base64.b64decode(rest).decode().partition(":")[2]


def body_secrets(fields: Mapping[str, Any]) -> Iterator[str]:
    """Some gateways take a key in the body."""
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from body_secrets(value)
        elif _is_secret(name, value):
            yield value


def without_secrets(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: without_secrets(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if not _is_secret(name, value)
    }


def _is_secret(name: str, value: Any) -> bool:
    return isinstance(value, str) and bool(re.search(SECRET_NAME, name, re.I))


def hide(text: str, secrets: Iterable[str]) -> str:
    """The text without any secret, or any long piece of one, even if it is escaped."""
    long_enough = (secret for secret in secrets if len(secret) >= _SHORTEST)
    patterns = {_pattern(piece) for secret in long_enough for piece in _pieces(secret)}
    # Pieces overlap, so each is only looked ahead for.
    matches = (match for pattern in patterns for match in re.finditer(f"(?=({pattern}))", text))
    parts: list[str] = []
    end = 0
    for low, high in sorted(match.span(1) for match in matches):
        if low > end or not parts:
            parts += [text[end:low], HIDDEN]
        end = max(end, high)
    return "".join(parts) + text[end:]


def _pieces(secret: str) -> set[str]:
    pieces = {secret[at : at + _PIECE] for at in range(len(secret) - _PIECE + 1)}
    # A part of a placeholder, such as sk-no-key-required, is an ordinary word.
    return {secret} | {piece for piece in pieces if not re.fullmatch(_WORDS, piece)}


def _pattern(piece: str) -> str:
    """Its punctuation may be escaped for JSON, a URL or HTML."""
    return "".join(
        character if character.isalnum() else rf"(?:{_ESCAPE}|\\{{0,7}}{re.escape(character)})"
        for character in piece
    )
