"""From a URL or an Airflow connection to an open database. No password gets past this module."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import sqlalchemy as sa

from ...errors import ConfigurationError, IcebergError, InvalidArgument, QueryFailed, import_extra
from ...storage.redaction import raise_alone, redact
from . import mysql
from .database import Database, Request, driver_of
from .postgres import Postgres, is_postgres_itself
from .sqlite import SQLite

_LIBPQ = ("postgres", "postgresql", "postgresql+psycopg", "postgresql+psycopg2")
_SAME_BACKEND = {"postgres": "postgresql", "mariadb": "mysql"}
_DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306}
# The options of a URL that choose the data, rather than how it is reached.
_PLACES = ("host", "hostaddr", "port", "unix_socket", "service", "dbname", "database", "schema", "catalog", "options")
_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class Server:
    place: tuple[Any, ...]  # the same for the same database, whatever the driver, the login and the password
    connect: Callable[[Request, contextlib.ExitStack], Database] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @contextlib.contextmanager
    def open(self, request: Request) -> Iterator[Database]:
        """Whatever fails inside is the database's or its driver's failure."""
        opened = contextlib.ExitStack()
        try:
            database = self.connect(request, opened)
            opened.callback(database.close)
            yield database
        except (IcebergError, MemoryError):
            raise
        except Exception as error:
            cause = getattr(error, "orig", None) or error
            said = redact(cause, {f"secret{n}": secret for n, secret in enumerate(self.secrets)}, self.secrets)
            raise_alone(
                QueryFailed(
                    f"The query could not be read, so nothing was written. {type(cause).__name__}: "
                    f"{said.strip()[:2000]}\nCheck the query, and that the database can be reached with this login."
                )
            )
        finally:
            with contextlib.suppress(Exception):
                opened.close()


def is_airflows(source: Any) -> bool:
    return hasattr(source, "get_hook") or hasattr(source, "get_conn")


def server_of(source: Any) -> Server:
    """It does not connect."""
    return _of_airflow(source) if is_airflows(source) else _of_url(parse_url(source))


def parse_url(source: Any) -> Any:
    url = None
    with contextlib.suppress(sa.exc.ArgumentError, ValueError):  # whose messages hold the text
        url = sa.engine.make_url(source) if isinstance(source, str | sa.engine.URL) else None
    # An @ in a password moves the rest of it into the host or the database, which errors show.
    is_cut = url and isinstance(source, str) and url.password and "@" in f"{url.host}{url.database}"
    if url is None or is_cut:
        raise InvalidArgument(
            "The database is not given by a URL. Give one such as postgresql://user:password@host/name, with an @ in "
            "the password written as %40; or an Airflow connection or hook."
        )
    return url


def _of_url(url: Any) -> Server:
    backend = _SAME_BACKEND.get(url.get_backend_name(), url.get_backend_name())
    options = {key: value if isinstance(value, str) else ",".join(value) for key, value in url.query.items()}
    secrets = [str(url.password or ""), *(value for key, value in options.items() if "pass" in key.lower())]
    secrets += [options.get(key, "") for key in ("pwd", "PWD", "token", "access_token")]
    database = url.database
    if backend == "sqlite" and database and not database.startswith((":memory:", "file:")):
        database = os.path.abspath(database)
    chosen = [options.get(key) for key in _PLACES] + [redact(options.get("odbc_connect", ""), {})]
    place = (backend, url.host, url.port or _DEFAULT_PORTS.get(backend), database, *chosen)
    connect = partial(_to_postgres, url, options) if url.drivername in _LIBPQ else partial(_by_sqlalchemy, url)
    return Server(place, connect, tuple(filter(None, secrets)))


def _to_postgres(url: Any, options: dict[str, str], request: Request, opened: contextlib.ExitStack) -> Database:
    """Not through SQLAlchemy, whose version 1.4 does not know psycopg 3."""
    given = {"host": url.host, "port": url.port, "user": url.username, "password": url.password, "dbname": url.database}
    settings = {"connect_timeout": _CONNECT_SECONDS} | {key: value for key, value in given.items() if value} | options
    uri = f"postgresql://?{urlencode(settings, quote_via=quote)}"
    driver = url.drivername.partition("+")[2] or _first_installed("psycopg", "psycopg2")
    return _database(import_extra(driver, "postgres").connect(uri), request, opened, uri)


def _by_sqlalchemy(url: Any, request: Request, opened: contextlib.ExitStack) -> Database:
    arguments = {}
    if url.drivername in ("mysql", "mariadb"):
        driver = _first_installed("pymysql", "MySQLdb")
        import_extra(driver, "mysql")
        url = url.set(drivername=f"{url.drivername}+{driver.lower()}")
    if url.get_backend_name() == "sqlite":
        arguments = {"check_same_thread": False}
        if url.database and not url.database.startswith((":memory:", "file:")) and not os.path.isfile(url.database):
            raise ConfigurationError(f"There is no SQLite database at {os.path.abspath(url.database)}. Check the URL.")
    try:
        engine = sa.create_engine(url, poolclass=sa.pool.NullPool, pool_reset_on_return=None, connect_args=arguments)
    except (ImportError, sa.exc.NoSuchModuleError) as error:
        raise_alone(ConfigurationError(f"There is no driver for {url.drivername}:// ({error}). Install its package."))
    opened.callback(engine.dispose)
    proxy = engine.raw_connection()
    opened.callback(proxy.close)
    database = _database(proxy.dbapi_connection, request, None)
    if type(database) is Database:
        database.style = engine.dialect.paramstyle
        database.doubles_percent = database.style in ("format", "pyformat")
        database.quote_mark = "`" if engine.dialect.identifier_preparer.initial_quote == "`" else '"'
    return database


def _of_airflow(source: Any) -> Server:
    """A hook connects in its own way, which may fetch a token or set up the session."""
    known = source
    if not hasattr(source, "get_hook") and hasattr(source, "get_conn_id"):
        known = source.get_connection(source.get_conn_id())
    place = tuple(getattr(known, name, None) for name in ("conn_id", "host", "port", "schema"))

    def connect(request: Request, opened: contextlib.ExitStack) -> Database:
        hook = source.get_hook() if hasattr(source, "get_hook") else source
        return _database(hook.get_conn(), request, opened)

    password = getattr(known, "password", None)
    host = redact(place[1] or "", {})  # which may be a whole URL
    return Server((place[0], host, *place[2:]), connect, (password,) if password and isinstance(password, str) else ())


def _database(
    connection: Any, request: Request, opened: contextlib.ExitStack | None, uri: str | None = None
) -> Database:
    if opened is not None:
        opened.callback(connection.close)
    driver = getattr(driver_of(connection), "__name__", "")
    if driver in ("psycopg", "psycopg2") and is_postgres_itself(connection):
        return Postgres(connection, request, uri)
    if driver in mysql.DRIVERS:
        return mysql.MySQL(connection, request)
    return (SQLite if isinstance(connection, sqlite3.Connection) else Database)(connection, request)


def _first_installed(*modules: str) -> str:
    return next((name for name in modules if importlib.util.find_spec(name)), modules[0])
