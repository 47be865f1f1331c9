"""The proxy that the environment names for a URL.

aiohttp's `trust_env` would also send loopback through it, and take a login from `.netrc` that clashes with a key.
"""

import os
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass

from grpo.runtime.errors import UserError
from grpo.runtime.secrets import remember_keys


def proxy_for(url: str) -> str | None:
    """The proxy in `HTTPS_PROXY` or `HTTP_PROXY`, else `ALL_PROXY`. None for this machine and what `NO_PROXY` lists."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    proxies = getproxies_environment()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or _is_this_machine(host) or proxy_bypass(parts.netloc) or _is_in_a_range(host, proxies.get("no", "")):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    remember_keys(proxy)
    scheme = proxy.partition("://")[0].lower()
    if scheme not in ("http", "https"):
        raise UserError(
            f"The environment names a {scheme} proxy for {host}, and only an HTTP proxy can be used. "
            f"Set {parts.scheme.upper()}_PROXY to one, or add {host} to NO_PROXY."
        )
    return proxy


def keep_from_proxies(host: str) -> None:
    """Adds a host to `NO_PROXY`, for users' HTTP clients, which would send even loopback through a proxy."""
    proxies = getproxies_environment()
    if proxies.keys() - {"no"} and not proxy_bypass(host):
        listed = ",".join(filter(None, [proxies.get("no"), host]))
        os.environ.update(no_proxy=listed, NO_PROXY=listed)


def _is_this_machine(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _is_in_a_range(host: str, no_proxy: str) -> bool:
    """Whether `no_proxy` has a range for it, such as 10.0.0.0/8, which curl and requests read and urllib does not."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False
