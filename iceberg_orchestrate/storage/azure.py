"""adlfs, held to the login and the account that it is given."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass
from typing import Any

from ..errors import import_extra

# adlfs fills each from the environment when it is not given, and then takes the first that is set.
_SECRETS = ("connection_string", "account_key", "sas_token")
_APPLICATION = ("tenant_id", "client_id", "client_secret")


@dataclass(frozen=True)
class AzureToken:
    """A fixed bearer token, in the shape of Azure's asynchronous credentials."""

    token: str

    def __repr__(self) -> str:  # part of the key of an open file system
        return f"AzureToken({hash(self)})"

    async def get_token(self, *scopes: str, **options: Any) -> Any:
        return import_extra("azure.core.credentials", "azure").AccessToken(self.token, int(time.time()) + 3600)

    async def close(self) -> None:
        pass


def azure_filesystem(kind: Any, options: dict[str, Any]) -> Any:
    """The environment's login applies only if none is given, and only if it is for the location's account."""
    if not any(map(options.get, (*_SECRETS, "credential"))):
        if all(map(options.get, _APPLICATION)):
            login = import_extra("azure.identity.aio", "azure").ClientSecretCredential(*map(options.get, _APPLICATION))
        elif _environment_is_for_another(options.get("account_name")):
            login = (
                None if options.get("anon") else import_extra("azure.identity.aio", "azure").DefaultAzureCredential()
            )
        else:
            return kind(**options)
        options = options | {"credential": login}

    def do_connect(filesystem: Any) -> None:
        for name in _SECRETS:
            setattr(filesystem, name, options.get(name))
        kind.do_connect(filesystem)

    return type(kind.__name__, (kind,), {"do_connect": do_connect})(**options)


def _environment_is_for_another(account: str | None) -> bool:
    named = re.search(r"(?i)(?:^|;)\s*AccountName=([^;]+)", os.environ.get("AZURE_STORAGE_CONNECTION_STRING", ""))
    return bool(named and account and named[1].strip().lower() != account.lower())
