"""An Airflow connection as a catalog, read the way that Airflow's own Iceberg provider reads it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import ConfigurationError, UnsupportedFeature
from .compat import find_connection, mask_secret, require_reachable_secrets

if TYPE_CHECKING:
    from ..api.catalog import Catalog

logger = logging.getLogger("iceberg_orchestrate")

DEFAULT_CONN_ID = "iceberg_default"

# These choose an identity in a way that Iceberg has no property for. To pass over one would be to use another identity.
_UNSUPPORTED_EXTRAS = ("assume_role_method", "managed_identity_client_id", "workload_identity_tenant_id")


def iceberg_catalog(iceberg_conn_id: str = DEFAULT_CONN_ID) -> Catalog:
    """Open the `Catalog` of an Airflow connection. Call it inside a task, not while a DAG is parsed.

    Args:
        iceberg_conn_id: The connection. If it is "iceberg_default" and does not exist, `load_catalog()` is used.

    Raises:
        ConfigurationError: Any other connection does not exist, or Airflow's secrets backend cannot be reached.
    """
    return open_catalog(iceberg_conn_id, connection_properties(iceberg_conn_id))


def connection_properties(conn_id: str) -> dict[str, Any] | None:
    """None stands for the default catalog."""
    if (connection := find_connection(conn_id)) is not None:
        return _catalog_properties(connection)
    if conn_id != DEFAULT_CONN_ID:
        raise _missing(conn_id)
    _require_really_missing()
    return None


def open_catalog(conn_id: str, properties: Mapping[str, Any] | None) -> Catalog:
    from ..api.catalog import load_catalog
    from ..api.settings import properties_of

    _mask_secrets(properties or {})
    catalog = load_catalog() if properties is None else load_catalog(conn_id, **properties)
    _mask_secrets(properties_of(catalog))  # the environment and .pyiceberg.yaml may have added some
    if properties is None:
        from ..storage.redaction import redact

        settings = properties_of(catalog)
        place = redact(settings.get("uri") or settings.get("warehouse", ""), settings)
        logger.info("There is no connection %r. Using the catalog %r at %s", DEFAULT_CONN_ID, catalog.name, place)
    return catalog


def required_connection(conn_id: str) -> Any:
    if (connection := find_connection(conn_id)) is None:
        raise _missing(conn_id)
    return connection


def _missing(conn_id: str) -> ConfigurationError:
    return ConfigurationError(
        f"Airflow has no connection {conn_id!r}. Add it under Admin > Connections, or set "
        f"AIRFLOW_CONN_{str(conn_id).upper()}."
    )


def _require_really_missing() -> None:
    """Or an outage would send a task's rows to the embedded catalog of whichever worker ran it."""
    try:
        require_reachable_secrets(DEFAULT_CONN_ID)
    except Exception as error:
        raise ConfigurationError(
            f"It is not known whether the connection {DEFAULT_CONN_ID!r} exists ({type(error).__name__}), so the "
            "default catalog is not used in its place. Check Airflow's API server and secrets backend, and try again."
        ) from error


def _catalog_properties(connection: Any) -> dict[str, Any]:
    properties = {"type": "rest", **_extra(connection)}
    if connection.host:
        properties["uri"] = connection.host.rstrip("/")
    if properties["type"] == "rest" and connection.login and connection.password:
        properties["credential"] = f"{connection.login}:{connection.password}"
    elif properties["type"] == "rest" and (connection.login or connection.password):
        logger.warning(
            "Connection %r has only one of login and password, so neither is used. Set both, or neither.",
            connection.conn_id,
        )
    if storage_conn_id := properties.pop("storage_conn_id", None):
        return _storage_properties(required_connection(storage_conn_id)) | properties
    return properties


def _storage_properties(connection: Any) -> dict[str, Any]:
    readers = {"aws": _aws_properties, "wasb": _azure_properties, "adls": _azure_properties}
    if connection.conn_type not in readers:
        raise UnsupportedFeature(
            f"The storage connection {connection.conn_id!r} has the type {connection.conn_type!r}. Use one of "
            f"{', '.join(readers)}, or put the storage properties in the Iceberg connection's extra."
        )
    extra = _extra(connection)
    if refused := next((key for key in _UNSUPPORTED_EXTRAS if extra.get(key) not in (None, "", "assume_role")), None):
        raise UnsupportedFeature(
            f"The storage connection {connection.conn_id!r} sets {refused}, which is not supported. Use one with "
            "keys, or leave storage_conn_id out to work as the worker's own identity."
        )
    return {key: value for key, value in readers[connection.conn_type](connection, extra).items() if value}


def _aws_properties(connection: Any, extra: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "s3.access-key-id": connection.login or extra.get("aws_access_key_id"),
        "s3.secret-access-key": connection.password or extra.get("aws_secret_access_key"),
        "s3.session-token": extra.get("aws_session_token"),
        "s3.region": extra.get("region_name"),
        "s3.endpoint": extra.get("endpoint_url"),
        "s3.profile-name": extra.get("profile_name"),
        "s3.role-arn": extra.get("role_arn"),
        "client.assume-role.external-id": (extra.get("assume_role_kwargs") or {}).get("ExternalId"),
    }


def _azure_properties(connection: Any, extra: Mapping[str, Any]) -> dict[str, Any]:
    """With a tenant, login and password are a service principal's. Without, they are the account's."""
    names = ("client-id", "client-secret") if extra.get("tenant_id") else ("account-name", "account-key")
    properties = dict(zip(names, (connection.login, connection.password), strict=True))
    for key in ("tenant_id", "account_name", "account_key", "sas_token", "connection_string"):
        properties |= {key.replace("_", "-"): extra[key]} if extra.get(key) else {}
    return {f"adls.{key}": value for key, value in properties.items()}


def _extra(connection: Any) -> dict[str, Any]:
    return dict(connection.extra_dejson or {})


def _mask_secrets(properties: Mapping[str, Any]) -> None:
    from ..spec.metadata import as_properties
    from ..storage.redaction import secrets_in

    for secret in secrets_in(as_properties({key: value for key, value in properties.items() if value is not None})):
        mask_secret(secret)
