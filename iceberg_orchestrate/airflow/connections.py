"""An Airflow connection as a catalog, read the way that Airflow's own Iceberg provider reads it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import ConfigurationError, UnsupportedFeature
from .compat import find_connection, mask_secret, require_reachable_secrets

if TYPE_CHECKING:
    from ..catalogs import Catalog

logger = logging.getLogger("iceberg_orchestrate")

DEFAULT_CONN_ID = "iceberg_default"

# For each type of storage connection: Iceberg's properties, and where such a connection has their values.
_STORAGE_FIELDS = {
    "aws": {
        "s3.access-key-id": ("login", "aws_access_key_id"),
        "s3.secret-access-key": ("password", "aws_secret_access_key"),
        "s3.session-token": ("aws_session_token",),
        "s3.region": ("region_name",),
        "s3.endpoint": ("endpoint_url",),
    },
}
# Extras that choose another identity. To pass over one would be to work under the wrong credentials.
_UNSUPPORTED_EXTRAS = ("role_arn", "profile_name")


def iceberg_catalog(iceberg_conn_id: str = DEFAULT_CONN_ID) -> Catalog:
    """The catalog of a connection. Call it inside a task, not while a DAG is parsed."""
    from ..catalogs import load_catalog

    if (connection := find_connection(iceberg_conn_id)) is not None:
        properties = _catalog_properties(connection)
        _mask_secrets(properties)
        catalog = load_catalog(iceberg_conn_id, **properties)
    elif iceberg_conn_id == DEFAULT_CONN_ID:
        _require_really_missing()
        catalog = load_catalog()
    else:
        raise _missing(iceberg_conn_id)
    _mask_secrets(catalog._backend.properties)  # the environment and .pyiceberg.yaml may have added some
    if connection is None:
        from ..storage.redaction import redact

        settings = catalog._backend.properties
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
        logger.warning("Connection %r has only one of login and password, so neither is used.", connection.conn_id)
    if storage_conn_id := properties.pop("storage_conn_id", None):
        return _storage_properties(required_connection(storage_conn_id)) | properties
    return properties


def _storage_properties(connection: Any) -> dict[str, Any]:
    name, values = connection.conn_id, _extra(connection)
    if connection.conn_type not in _STORAGE_FIELDS:
        raise UnsupportedFeature(
            f"The storage connection {name!r} has the type {connection.conn_type!r}. Use one of "
            f"{', '.join(_STORAGE_FIELDS)}, or put the storage properties in the Iceberg connection's extra."
        )
    if refused := [key for key in _UNSUPPORTED_EXTRAS if values.get(key)]:
        raise UnsupportedFeature(
            f"The storage connection {name!r} sets {refused[0]}, which is not supported. Use a connection with keys."
        )
    values |= {"login": connection.login, "password": connection.password}
    fields = _STORAGE_FIELDS[connection.conn_type].items()
    return {key: value for key, places in fields if (value := next(filter(None, map(values.get, places)), None))}


def _extra(connection: Any) -> dict[str, Any]:
    return dict(connection.extra_dejson or {})


def _mask_secrets(properties: Mapping[str, Any]) -> None:
    from ..spec.metadata import as_properties
    from ..storage.redaction import secrets_in

    for secret in secrets_in(as_properties({key: value for key, value in properties.items() if value is not None})):
        mask_secret(secret)
