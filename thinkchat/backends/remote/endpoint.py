"""Which server the user named, and what may be sent to it."""

import os
import re

import httpx

from thinkchat.backends.remote import ROUTES
from thinkchat.backends.remote.hiding import (
    SECRET_NAME,
    body_secrets,
    header_secrets,
    hide,
    without_secrets,
)
from thinkchat.config import Config, Profile, config_path
from thinkchat.errors import ThinkchatError
from thinkchat.files import user_path
from thinkchat.network import Proxy, is_loopback, proxy_for
from thinkchat.records import Record
from thinkchat.settings import Source, template_args_table, template_args_text

KEY_VARIABLE = "THINKCHAT_API_KEY"
_KEY_IN_QUERY = re.compile(rf"[?&][^=&]*({SECRET_NAME})[^=&]*=", re.I)
_ROUTE_ENDING = re.compile(r"/(chat/completions|completions|models)$")
_VERSION = re.compile(r"/v\d")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Endpoint(Record, frozen=True):
    """`profile` has the source's overrides applied. `api` is the path that /models hangs from."""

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
        return hide(text, [*secrets, self.proxy.password if self.proxy else ""])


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
    template = profile.template and str(config_path().parent / user_path(profile.template))
    profile = profile.replace(
        model=source.model or profile.model,
        template=source.template or template,
        route=source.route or profile.route or "auto",
        ctx=source.ctx or profile.ctx,
        markers=source.markers or profile.markers,
        template_args=template_args_text(
            template_args_table(profile.template_args, source.template_args)
        ),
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
        plain = re.fullmatch(
            r"[A-Z_]+|[a-z_]+|[A-Z][A-Z0-9]{0,15}(_[A-Z0-9]{1,15})+", profile.api_key_env
        )
        variable = profile.api_key_env if plain else "the variable that api_key_env names"
        raise ThinkchatError(f"Profile {name} takes its key from {variable}, which is not set.")
    for header, value in profile.headers.items():
        if not (_HEADER_NAME.fullmatch(header) and value.isascii() and value.isprintable()):
            raise ThinkchatError(f"A header of profile {name} holds characters HTTP cannot carry.")
        headers[header.lower()] = value.strip()
    return headers
