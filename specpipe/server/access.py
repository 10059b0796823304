"""Who may use the server: API keys, and the checks that keep web pages away from a server on loopback."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..core.errors import UserError
from .errors import ApiError

KEYS_VARIABLE = "SPECPIPE_API_KEYS"
MAX_KEY_COUNT = 1024
TENANT_SCOPE_KEY = "specpipe.tenant"


def is_loopback(host: str) -> bool:
    """No name is resolved: any name other than localhost could point elsewhere later."""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


def _hash_key(key: bytes) -> bytes:
    """Keys are compared by their digests, so the time of a comparison reveals nothing of a key."""
    return hashlib.sha256(key).digest()


def _parse_hostname(host: str) -> str:
    """Return `host` in lowercase and without its port, or an empty string if it is malformed."""
    with suppress(ValueError):
        if (parts := urlsplit(f"//{host}")).netloc == host and "@" not in host:
            return parts.hostname or ""
    return ""


class AccessPolicy:
    """Each API key is a tenant. Without keys there is one tenant, on this machine."""

    def __init__(self, host: str, allowed_hosts: Iterable[str]) -> None:
        keys_text = os.environ.get(KEYS_VARIABLE, "")
        digests = dict.fromkeys(_hash_key(os.fsencode(key.strip())) for key in keys_text.split(",") if key.strip())
        if len(digests) > MAX_KEY_COUNT or (keys_text and not digests):
            raise UserError(f"${KEYS_VARIABLE} has {len(digests)} keys; expected 1 to {MAX_KEY_COUNT}")
        if not (digests or is_loopback(host)):
            raise UserError(f"task.host={host} is reachable from other machines, so set API keys in ${KEYS_VARIABLE}")
        self._tenants = {digest: tenant for tenant, digest in enumerate(digests)}
        self.key_count = len(digests)
        self._allowed_hosts = {_parse_hostname(name) or name.lower() for name in allowed_hosts}
        self._checks_host = is_loopback(host) or bool(self._allowed_hosts)

    def authorize_request(self, scope: Scope) -> int:
        """Return the request's tenant, or raise an ApiError."""
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        hostname = _parse_hostname(host)
        if self._checks_host and not (is_loopback(hostname) or hostname in self._allowed_hosts):
            raise ApiError(403, f"the Host header {host!r:.80} is not in task.allowed_hosts")
        is_other_origin = "origin" in headers and headers["origin"].partition("://")[2].lower() != host.lower()
        if is_other_origin or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise ApiError(403, "cross-origin requests are refused")
        if scope["path"].removeprefix(scope.get("root_path", "")) == "/health":
            return 0
        if not self._tenants:
            if (client := scope.get("client")) and not is_loopback(client[0]):  # another ASGI server chose the address
                raise ApiError(403, f"without ${KEYS_VARIABLE}, only clients on loopback are served")
            return 0
        scheme, _, key = headers.get("authorization", "").partition(" ")
        tenant = self._tenants.get(_hash_key(key.strip().encode("latin-1")))
        if scheme.lower() != "bearer" or tenant is None:
            raise ApiError(401, "a valid API key is required, as the header 'Authorization: Bearer KEY'")
        return tenant


class AccessMiddleware:
    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app, self._policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                scope[TENANT_SCOPE_KEY] = self._policy.authorize_request(scope)
            except ApiError as error:
                return await error.build_response()(scope, receive, send)
        await self._app(scope, receive, send)
