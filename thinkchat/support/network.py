"""The proxy and the certificates that the usual variables give for a URL.

The HTTP library's own reading of them fails on entries that curl takes, for any URL, and its
errors name no variable.
"""

import ipaddress
import os
import re
import ssl
from base64 import b64encode
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies

from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record

_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")
_OPENSSL_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_CERTIFICATE_VARIABLES = (*_OPENSSL_VARIABLES, "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# OpenSSL's codes for an issuer that is unknown, and for a certificate that signed itself.
_UNTRUSTED = (2, 18, 19, 20, 21)


class Proxy(Record, frozen=True):
    """A proxy, and where the user set it. Show only `label`: the URL may hold a password."""

    url: str
    setting: str

    def __repr__(self) -> str:
        return f"Proxy({self.setting!r})"

    @property
    def label(self) -> str:
        return f"the proxy at {urlsplit(self.url).netloc.rpartition('@')[2]}"

    @property
    def secrets(self) -> list[str]:
        """Its password, and the Base64 in which that is sent."""
        parts = urlsplit(self.url)
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        return [password, b64encode(f"{user}:{password}".encode()).decode()] if password else []


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def proxy_for(url: str) -> Proxy | None:
    """The proxy through which a URL is reached. Loopback never goes through one."""
    parts = urlsplit(url)
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    if is_loopback(host):
        return None
    proxies = getproxies()
    scheme = parts.scheme if proxies.get(parts.scheme) else "all"
    exempt = proxies.get("no", "").lower().replace(",", " ").split()
    if not proxies.get(scheme) or any(_covers(entry, host, port) for entry in exempt):
        return None
    names = f"{scheme}_proxy", f"{scheme}_proxy".upper()
    setting = next(filter(os.environ.get, names), "the system's proxy settings")
    return Proxy(_proxy_url(proxies[scheme].strip(), setting), setting)


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether an entry of NO_PROXY, which is a domain, an address or a range, takes in the host."""
    entry = entry.rpartition("://")[2].rstrip("/")
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", entry):
        return int(with_port[2]) == port and _covers(with_port[1], host, port)
    try:
        network = ipaddress.ip_network(re.sub(r"[][]", "", entry), strict=False)
        return ipaddress.ip_address(host) in network
    except ValueError:
        return entry == "*" or f".{host.rstrip('.')}".endswith(f".{entry.strip('*.')}")


def _proxy_url(text: str, setting: str) -> str:
    # GNOME writes socks:// for SOCKS 5.
    url = re.sub("^socks://", "socks5://", text) if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(url)
        plausible = re.fullmatch(r"[\w.:-]+", parts.hostname or "") and parts.port != 0
        # With a bare / or # in the password, a part of it would pass for the host.
        whole = "@" not in parts.path + parts.query + parts.fragment
        if parts.scheme in _PROXY_SCHEMES and plausible and whole and url.isprintable():
            return url
    except ValueError:
        pass
    raise ThinkchatError(
        f"The proxy in {setting} cannot be used. It should look like http://HOST:PORT or "
        "socks5://HOST:PORT, with any signs in its password percent-encoded."
    )


def certificates() -> ssl.SSLContext:
    """The authorities to trust. OpenSSL's variables replace the public ones; others add to them."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not any(map(os.environ.get, _OPENSSL_VARIABLES)):
        import certifi

        context.load_verify_locations(certifi.where())
        context.load_default_certs()
    for name in filter(os.environ.get, _CERTIFICATE_VARIABLES):
        path = Path(os.environ[name]).expanduser()
        try:
            # SSL_CERT_DIR is a list of folders, of which OpenSSL skips those that are missing.
            is_folder = name == "SSL_CERT_DIR" or path.is_dir()
            context.load_verify_locations(*((None, path) if is_folder else (path, None)))
        except OSError as error:
            why = "It holds no PEM certificate" if isinstance(error, ssl.SSLError) else None
            raise ThinkchatError(
                f"{name} names {path}, which cannot be used. {why or error.strerror}."
            ) from None
    return context


def root_cause(error: BaseException) -> BaseException:
    if isinstance(error, BaseExceptionGroup):
        return root_cause(error.exceptions[0])
    cause = error.__cause__ or error.__context__
    return root_cause(cause) if cause and not isinstance(error, ssl.SSLError) else error


def connection_remedy(error: BaseException, proxy: Proxy | None) -> str | None:
    """What to do about a failure to connect, if the certificates or the proxy may be at fault."""
    cause = root_cause(error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        if cause.verify_code not in _UNTRUSTED:
            return "Check the URL, the server's certificate and this machine's clock."
        if named := list(filter(os.environ.get, _CERTIFICATE_VARIABLES)):
            return f"Its certificate's authority is not among those in {' or '.join(named)}."
        return "If you trust its certificate's authority, name its PEM file in SSL_CERT_FILE."
    if proxy:
        return f"Check {proxy.setting}, which names {proxy.label}, or add the host to NO_PROXY."
    if isinstance(cause, ssl.SSLError):
        return "If the server does not speak HTTPS, start the URL with http://."
    return None
