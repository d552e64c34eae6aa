"""Finding a catalog's properties, in the places where PyIceberg looks, and the backend that they call for."""

from __future__ import annotations

import importlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson
import yaml

from ..errors import ConfigurationError, Remedy, Setting, did_you_mean
from ..spec.metadata import as_properties
from ..storage.redaction import raise_alone
from .base import Backend

logger = logging.getLogger("iceberg_orchestrate")

HOME_VARIABLE = "ICEBERG_ORCHESTRATE_HOME"
DEFAULT_NAME = "default"

# Imported on use: each brings its own client library.
_BACKENDS = {"sql": "sql.SqlBackend", "rest": "rest.RestBackend", "hadoop": "hadoop.HadoopBackend"}
_BRIDGED = ("glue", "hive", "dynamodb", "bigquery")
_JAVA_CLASSES = {
    "org.apache.iceberg.rest.RESTCatalog": "rest",
    "org.apache.iceberg.jdbc.JdbcCatalog": "sql",
    "org.apache.iceberg.hadoop.HadoopCatalog": "hadoop",
    "org.apache.iceberg.hive.HiveCatalog": "hive",
    "org.apache.iceberg.aws.glue.GlueCatalog": "glue",
    "org.apache.iceberg.aws.dynamodb.DynamoDbCatalog": "dynamodb",
    "org.apache.iceberg.gcp.bigquery.BigQueryMetastoreCatalog": "bigquery",
}
_SCHEMES = {"http": "rest", "thrift": "hive", "sqlite": "sql", "postgres": "sql"}


def open_backend(name: str | None, given: Mapping[str, Any]) -> Backend:
    """Arguments win over the environment, and that over .pyiceberg.yaml."""
    settings = _file_settings()
    name = name or os.environ.get("PYICEBERG_DEFAULT_CATALOG") or str(settings.get("default-catalog", DEFAULT_NAME))
    configured = {str(key).lower(): value for key, value in (settings.get("catalog") or {}).items()}
    properties = {key.lower(): value for key, value in _flatten(configured.get(name.lower()) or {}).items()}
    properties |= _environment_properties(name) | _flatten(given)
    if properties.get("catalog-impl") and not properties.keys() & {"type", "py-catalog-impl"}:
        properties["type"] = _type_of_java_class(name, properties)
    if name == DEFAULT_NAME and not properties.keys() & {"uri", "type", "py-catalog-impl"}:
        properties = _embedded_properties() | properties
    if not properties:
        raise ConfigurationError(
            f"Catalog {name!r} is not configured.",
            Remedy(
                "Give its properties to {}, add it to .pyiceberg.yaml, or set PYICEBERG_CATALOG__{}__URI. {}",
                Setting("load_catalog()"),
                name.upper(),
                did_you_mean(name, [DEFAULT_NAME, *configured]),
            ),
        )
    module, _, backend = _backend_path(name, properties).partition(".")
    opened: Backend = getattr(importlib.import_module(f"{__package__}.{module}"), backend)(name, properties)
    return opened


def _implied_type(properties: Mapping[str, str]) -> str:
    return next((kind for start, kind in _SCHEMES.items() if properties.get("uri", "").startswith(start)), "")


def _type_of_java_class(name: str, properties: Mapping[str, str]) -> str:
    named = properties["catalog-impl"]
    if named not in _JAVA_CLASSES and (implied := _implied_type(properties)):
        logger.warning(
            "Catalog %r is opened as type=%s, by its uri; the Java class %s is not used.", name, implied, named
        )
    if kind := _implied_type(properties) or _JAVA_CLASSES.get(named):
        return kind
    raise ConfigurationError(
        f"Catalog {name!r} has catalog-impl={named}, a Java class that Python cannot run. Give the type and uri of a "
        "catalog that holds the same tables, such as its REST endpoint, or a Python class as py-catalog-impl."
    )


def _backend_path(name: str, properties: Mapping[str, str]) -> str:
    kind = properties.get("type", _implied_type(properties)).lower()
    if kind in _BRIDGED or "py-catalog-impl" in properties:
        return "bridge.BridgeBackend"
    if kind not in _BACKENDS:
        problem = (
            f"has the type {kind!r}, which is not known" if kind else "has no 'type', and no 'uri' that implies one"
        )
        raise ConfigurationError(f"Catalog {name!r} {problem}. {did_you_mean(kind, [*_BACKENDS, *_BRIDGED])}")
    return _BACKENDS[kind]


def _embedded_properties() -> dict[str, str]:
    from .sql import sqlite_uri  # only here, since it brings SQLAlchemy

    home = Path(os.environ.get(HOME_VARIABLE) or "~/.iceberg_orchestrate").expanduser().absolute()
    return {"type": "sql", "uri": sqlite_uri(str(home / "catalog.db")), "warehouse": f"file://{home / 'warehouse'}"}


def _file_settings() -> dict[str, Any]:
    for folder in filter(None, (os.environ.get("PYICEBERG_HOME"), os.path.expanduser("~"), os.getcwd())):
        path = Path(folder, ".pyiceberg.yaml")
        if not path.is_file():
            continue
        try:
            settings = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}  # every value stays text
        except (yaml.YAMLError, OSError) as error:
            # The parser's own message quotes the line, which may hold a secret.
            mark = getattr(error, "problem_mark", None)
            where = f" at line {mark.line + 1}" if mark else ""
            raise_alone(ConfigurationError(f"{path} cannot be read as YAML{where}. Correct the file."))
        catalogs = settings.get("catalog") or {} if isinstance(settings, dict) else None
        if not isinstance(catalogs, dict) or not all(isinstance(c or {}, dict) for c in catalogs.values()):
            raise ConfigurationError(f"{path} must map 'catalog' to names, and each name to properties. Correct it.")
        if settings:
            return dict(settings)
    return {}


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            flat[f"{prefix}{key}"] = orjson.dumps(value, default=str).decode()
        elif value is not None:
            flat |= as_properties({f"{prefix}{key}": value})
    return flat


def _environment_properties(name: str) -> dict[str, str]:
    """PYICEBERG_CATALOG__LAKE__S3__ACCESS_KEY_ID is the property s3.access-key-id of the catalog "lake"."""
    prefix = f"pyiceberg_catalog__{name.lower().replace('-', '_')}__"
    return {
        variable[len(prefix) :].lower().replace("__", ".").replace("_", "-"): value
        for variable, value in os.environ.items()
        if variable.lower().startswith(prefix)
    }
