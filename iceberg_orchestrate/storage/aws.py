"""AWS credentials from Iceberg's properties, for S3 and for signing REST requests."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from ..errors import ConfigurationError, import_extra


class AwsIdentity(NamedTuple):
    """With no keys and no profile, AWS's default chain decides."""

    key: str | None
    secret: str | None
    token: str | None
    profile: str | None
    region: str | None
    role: str | None
    role_session: str | None
    external_id: str | None

    def __repr__(self) -> str:
        return "AwsIdentity()"


def first_of(properties: Mapping[str, str], *keys: str) -> str | None:
    return next(filter(None, map(properties.get, keys)), None)


def wants_remote_signing(properties: Mapping[str, str]) -> bool:
    """In the protocol's spelling, or in PyIceberg's."""
    return properties.get("s3.remote-signing-enabled", "").strip().lower() == "true" or bool(
        properties.get("s3.signer")
    )


def aws_identity(properties: Mapping[str, str], service: str) -> AwsIdentity:
    """`service` is the prefix, "s3" or "rest", whose properties win over client.*."""

    def either(name: str, *others: str) -> str | None:
        return first_of(properties, f"{service}.{name}", f"client.{name}", *others)

    # A key, its secret and its token belong together, so all come from one prefix.
    prefix = service if first_of(properties, f"{service}.access-key-id", f"{service}.secret-access-key") else "client"
    key, secret, token = (
        first_of(properties, f"{prefix}.{name}") for name in ("access-key-id", "secret-access-key", "session-token")
    )
    if bool(key) != bool(secret):
        raise ConfigurationError(
            f"Only one of {prefix}.access-key-id and {prefix}.secret-access-key is set. Set both, or neither."
        )
    return AwsIdentity(
        key,
        secret,
        token,
        profile=None if key else either("profile-name"),
        region=either("region", "client.assume-role.region"),
        role=either("role-arn", "client.assume-role.arn"),
        role_session=either("role-session-name", "client.assume-role.session-name"),
        external_id=properties.get("client.assume-role.external-id"),
    )


def current_keys(identity: AwsIdentity) -> Any:
    """botocore's frozen credentials, renewed when they near their end."""
    return _credentials(identity, os.getpid()).get_frozen_credentials()


def default_region(identity: AwsIdentity) -> str | None:
    return identity.region or os.environ.get("AWS_REGION") or _session(identity).get_config_variable("region")


def _session(identity: AwsIdentity) -> Any:
    return import_extra("botocore.session", "s3").Session(profile=identity.profile)


@lru_cache(maxsize=32)
def _credentials(identity: AwsIdentity, process: int) -> Any:
    session = _session(identity)
    if identity.key:
        session.set_credentials(identity.key, identity.secret, identity.token)
    if identity.region:
        session.set_config_variable("region", identity.region)
    if (source := session.get_credentials()) is None:
        raise ConfigurationError(
            "No AWS credentials were found. Set client.access-key-id and client.secret-access-key, or an AWS profile."
        )
    if not identity.role:
        return source
    botocore = import_extra("botocore.credentials", "s3")
    extras = {"RoleSessionName": identity.role_session, "ExternalId": identity.external_id}
    given = {name: value for name, value in extras.items() if value}
    fetcher = botocore.AssumeRoleCredentialFetcher(session.create_client, source, identity.role, given)
    return botocore.DeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")
