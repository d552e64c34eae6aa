"""What a REST catalog hands out with a table: settings and credentials for its storage, which expire."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..errors import CatalogError
from ..spec.metadata import as_properties
from ..spec.types import Json
from ..storage.aws import wants_remote_signing
from ..storage.locations import parse_location
from ..storage.redaction import secrets_in
from .rest_auth import renew_after

logger = logging.getLogger("iceberg_orchestrate")

_ASSUMED_LIFETIME_SECONDS = 900  # the shortest that AWS grants, for credentials that do not state their own
_PAUSE_SECONDS = 10  # between renewals that fail, or that bring nothing newer
_OWN_AWS_LOGIN = ("s3.session-token", "s3.role-arn", "client.role-arn", "client.assume-role.arn", "s3.anonymous")


@dataclass(frozen=True, repr=False)
class Grant:
    config: Mapping[str, str]
    credentials: Mapping[str, Mapping[str, str]]  # by the prefix of the locations that they are for
    renew_at: float
    expires_at: float
    signing: Json | None = None  # the protocol's remote-signing-config

    @staticmethod
    def from_json(answer: Json, config: Mapping[str, str] | None = None) -> Grant:
        """`answer` is a loaded table or, with the table's earlier `config`, just its credentials."""
        config = as_properties(answer.get("config")) if config is None else config
        credentials = {str(c["prefix"]): as_properties(c["config"]) for c in answer.get("storage-credentials") or ()}
        sources, now, signing = [*credentials.values(), dict(config)], time.time(), answer.get("remote-signing-config")
        stated = [int(v) / 1000 for s in sources for key, v in s.items() if "expires-at" in key and v.isdecimal()]
        if not stated and not any(map(secrets_in, sources)):
            return Grant(config, credentials, float("inf"), float("inf"), signing)
        expires_at = min(stated, default=now + _ASSUMED_LIFETIME_SECONDS)
        usable_for = renew_after(expires_at - now) if expires_at > now else _PAUSE_SECONDS
        return Grant(config, credentials, now + usable_for, expires_at, signing)

    @property
    def has_only_scoped_credentials(self) -> bool:
        """Polaris also puts keys in `config`, and those serve every path outside the prefixes."""
        in_config = {key: value for key, value in self.config.items() if key != "token"}
        expires = bool(secrets_in(in_config)) or any("expires-at" in key for key in in_config)
        return bool(self.credentials) and not expires and self.signing is None

    def asks_for_signing(self, settings: Mapping[str, str]) -> bool:
        return self.signing is not None or wants_remote_signing({**settings, **self.config})

    def properties_for(self, location: str) -> dict[str, str]:
        spellings = location, "{}://{}{}".format(*parse_location(location))  # s3a:// is s3://
        prefixes = [prefix for prefix in self.credentials if any(s.startswith(prefix) for s in spellings)]
        found = {**self.config, **(self.credentials[max(prefixes, key=len)] if prefixes else {})}
        # Vended keys are a whole login: no part of the user's own may be mixed in.
        return dict.fromkeys(_OWN_AWS_LOGIN if "s3.access-key-id" in found else (), "") | found


class TableAccess:
    """A `Storage.vended` that renews its grant. It pickles, so that a worker renews for itself."""

    def __init__(self, grant: Grant, renew: Callable[[Grant], Grant]) -> None:
        self.grant, self._renew = grant, renew
        self._renew_at = grant.renew_at

    def __call__(self, location: str) -> Mapping[str, str]:
        return self.current().properties_for(location)

    def renew(self) -> Grant:
        self.grant = self._renew(self.grant)
        self._renew_at = self.grant.renew_at
        return self.grant

    def current(self) -> Grant:
        now = time.time()
        if now >= self._renew_at:
            if now < self.grant.expires_at:  # other threads go on with the old grant meanwhile
                self._renew_at = min(now + _PAUSE_SECONDS, self.grant.expires_at)
            try:
                self.renew()
            except CatalogError as error:
                if now >= self.grant.expires_at:
                    raise
                logger.warning(
                    "The storage credentials were not renewed, and the old ones are used until they expire. %s", error
                )
        return self.grant
