"""This module says which proxy a URL is reached through, by the rules that kubectl follows.

aiohttp's own `trust_env` would not do. It sends even loopback through the proxy, knows no address
ranges in NO_PROXY, which clusters rely on, and adds credentials from ~/.netrc.
"""

import contextlib
import ipaddress
import urllib.request
from urllib.parse import urlsplit

from giveway._protocol.errors import UserError


def proxy_for(url: str, stated: str | None = None) -> str | None:
    """Return the `stated` proxy, or else that of HTTPS_PROXY or HTTP_PROXY, or None."""
    proxy = stated or _from_environment(url)
    if not proxy:
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    scheme, _, _ = proxy.partition("://")
    if scheme.lower() not in ("http", "https"):
        raise UserError(f"a proxy of the kind '{scheme}' is not supported. Name an HTTP proxy.")
    return proxy


def describe_route(proxy: str | None) -> str:
    """Return words to follow an address in an error. They leave out the proxy's password."""
    if proxy is None:
        return ""
    _, _, address = proxy.partition("://")
    return f" (through the proxy {address.rpartition('@')[2].rstrip('/')})"


def _from_environment(url: str) -> str | None:
    try:
        parts = urlsplit(url)
    except ValueError:
        return None  # The request will fail, and say why.
    proxies = urllib.request.getproxies_environment()
    host = parts.hostname or ""
    if host == "localhost" or _is_in_ranges(host, f"127.0.0.0/8,::1,{proxies.get('no', '')}"):
        return None
    if urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return proxies.get(parts.scheme)


def _is_in_ranges(host: str, ranges: str) -> bool:
    for each in ranges.split(","):
        # Either of the two may be a name, and not an address.
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(each.strip(), strict=False):
                return True
    return False
