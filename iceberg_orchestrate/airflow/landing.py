"""The files that a sensor or a watcher waits for, in a form that Airflow may store: plain values, and no secret."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import InvalidArgument, require_choice
from ..run import ON_CHANGE, OnChange
from .announcements import TableAddress
from .compat import file_system

if TYPE_CHECKING:
    from ..api.table import Table
    from .polling import Poller

Json = dict[str, Any]

_MAX_LISTED_FILES = 100
_PASSWORD = re.compile(r"://[^/@]*:[^/@]*@")
_NO_SECRETS = (
    "Airflow stores the source of a sensor or an asset watcher in its database, so it cannot have {}. Give an "
    "ObjectStoragePath with a conn_id, or put the credentials in the environment."
)


@dataclass(frozen=True)
class Landing:
    """Its JSON is a stored format. A place has a `url` and, if it is an ObjectStoragePath, a `conn_id`."""

    places: Sequence[Json]
    load_name: str
    skips_changed: bool
    min_age: float | None

    @staticmethod
    def of(source: Any, load_name: str | None, on_change: OnChange | None, min_age: timedelta | None) -> Landing:
        if hasattr(source, "loaded_until"):  # a NewFiles, whose class is too costly to import while a DAG is parsed
            if (load_name, on_change, min_age) != (None, None, None):
                raise InvalidArgument("A NewFiles has its own name, on_change and min_age. Give them there only.")
            if source.storage_options:
                raise InvalidArgument(_NO_SECRETS.format("storage_options"))
            require_no_template(source)
            return Landing.of(source.sources, source.name, source.on_change, source.min_age)
        require_choice("value for on_change", on_change or ON_CHANGE[0], ON_CHANGE)
        if min_age is not None and not (isinstance(min_age, timedelta) and min_age >= timedelta(0)):
            raise InvalidArgument(f"min_age={min_age!r} is not a length of time. Give a timedelta, 0 or more.")
        if not (places := [_place(each) for each in (source if isinstance(source, list | tuple) else [source])]):
            raise InvalidArgument("source names no files to wait for. Name a folder or a glob.")
        seconds = None if min_age is None else min_age.total_seconds()
        return Landing(places, "files" if load_name is None else load_name, on_change == "skip", seconds)

    @staticmethod
    def parse(text: str) -> Landing:
        return Landing(**json.loads(text))

    @property
    def text(self) -> str:
        """One string, since some Airflows give a watcher its nested arguments back in another shape."""
        return json.dumps(asdict(self), sort_keys=True)

    def asset_name(self, to: TableAddress) -> str:
        """A stored format: Airflow keeps the asset's events and its watcher's state under it."""
        digest = hashlib.sha256(json.dumps([self.places, self.load_name], sort_keys=True).encode()).hexdigest()
        return f"{to.name}/new-files-{digest[:8]}"

    def sources(self) -> list[Any]:
        """With their credentials. This asks Airflow for connections."""
        return [_located(**place) if "conn_id" in place else place["url"] for place in self.places]

    def look(self, sources: Sequence[Any], branch: str, table: Table) -> Json | None:
        from ..ingest.new_files import NewFiles
        from ..steps.arrivals import waiting_files

        age = None if self.min_age is None else timedelta(seconds=self.min_age)
        files = NewFiles(sources, name=self.load_name, on_change="skip" if self.skips_changed else "error", min_age=age)
        if (found := waiting_files(files, table, branch)) is None:
            return None
        listed = {"file_count": len(found.files), "files": list(found.files[:_MAX_LISTED_FILES])}
        return {"table": table.name, "branch": branch, **listed, "key": found.key}


class LandingPoller:
    """A trigger's looks at one Landing."""

    def __init__(self, landing: Landing, branch: str, poller: Poller) -> None:
        self._landing, self._branch, self._poller = landing, branch, poller
        self._sources: list[Any] | None = None

    async def look(self) -> Json | None:
        """After a failure the connections are read again, since their credentials may have been replaced."""
        sources, self._sources = self._sources or await self._poller.ask_airflow(self._landing.sources), None
        found = await self._poller.poll(partial(self._landing.look, sources, self._branch))
        self._sources = sources
        return found


def require_no_template(files: Any) -> None:
    """Airflow renders nothing inside a NewFiles, so it would wait for ever for a folder with braces in its name."""
    if any("{{" in str(source) or "{%" in str(source) for source in getattr(files, "sources", ())):
        raise InvalidArgument(
            "A template inside a NewFiles is not rendered. Give the path itself as source=, and to a write also "
            "new_only=True."
        )


@dataclass(frozen=True)
class _Located:
    url: str
    storage_options: Mapping[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return self.url


def _located(url: str, conn_id: str | None) -> _Located:
    from ..files.sources import reported

    with reported(url):
        return _Located(url, file_system(url.partition("://")[0], conn_id).storage_options)


def _place(source: Any) -> Json:
    options = dict(getattr(source, "storage_options", {}))
    conn_id = options.pop("conn_id", None) or getattr(source, "conn_id", None)
    if options:
        raise InvalidArgument(_NO_SECRETS.format("storage options"))
    if not hasattr(source, "samestore"):
        if not isinstance(source, str | os.PathLike) and not hasattr(source, "storage_options"):
            raise InvalidArgument(f"A {type(source).__name__} is not a path or a URL. Name a folder or a glob.")
        place: Json = {"url": str(source)}
    elif source.protocol in ("", "file", "local"):
        place = {"url": source.path}
    else:
        place = {"url": f"{source.protocol}://{source.path}", "conn_id": conn_id}
    if _PASSWORD.search(place["url"]) or ":" in (conn_id or ""):  # an ObjectStoragePath takes user:password for its id
        raise InvalidArgument(_NO_SECRETS.format("a password in its URL"))
    if re.search(r"(^|::)https?://", place["url"]):  # nor may a signed address be stored
        raise InvalidArgument(
            "New files cannot be detected at an HTTP URL, since a web server lists no files and no versions. "
            "Download them to a folder, and name that."
        )
    return place
