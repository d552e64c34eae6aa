"""The REST catalog, by Iceberg's OpenAPI specification."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from ..errors import (
    CatalogError,
    IcebergError,
    InvalidArgument,
    NoSuchTable,
    Remedy,
    Setting,
    UnsupportedFeature,
)
from ..spec.metadata import TableMetadata
from ..spec.types import Json
from ..spec.updates import Requirement, Update, requirements_for, upgrade_format
from ..storage.files import PLANNING_MODE, Storage
from ..storage.locations import absolute_location
from ..storage.redaction import raise_alone
from ..storage.state import TableState
from .base import Backend, Identifier, NewTable, TableCommit, dotted, folder_name
from .refusals import Busy, Refused
from .rest_access import Grant, TableAccess
from .rest_client import Reply, RestClient
from .rest_commits import advice_on_refusal, needs_every_ref, one_removal_each
from .rest_signer import RemoteSigner

logger = logging.getLogger("iceberg_orchestrate")

_MAX_REMEMBERED = 256
_TRANSACTIONS = "transactions/commit"


class RestBackend(Backend):
    def __init__(self, name: str, properties: Mapping[str, str]) -> None:
        super().__init__(name, properties)
        self.required_property("uri", "https://catalog.example.com/api")
        self.client = RestClient(name, self.properties)
        self._loaded: dict[Identifier, tuple[str, TableState]] = {}  # each with its ETag

    def load_table(self, identifier: Identifier) -> TableState:
        etag, known = self._loaded.get(identifier, ("", None))
        reply = self.client.request("GET", self._path(identifier), headers={"if-none-match": etag} if etag else None)
        if known and reply.status == 304:
            return known
        self._loaded.pop(identifier, None)
        state = self._state(identifier, self._checked(reply, "load", identifier), "load")
        if etag := reply.headers.get("etag", ""):
            self._loaded[identifier] = etag, state
            for old in list(self._loaded)[:-_MAX_REMEMBERED]:
                self._loaded.pop(old, None)
        return state

    def commit(self, base: TableState, requirements: Sequence[Requirement], updates: Sequence[Update]) -> TableState:
        commit = TableCommit(base, requirements, updates)
        access = base.storage.vended
        token = access.grant.config.get("token") if isinstance(access, TableAccess) else None
        reply = self._post_commit(self._path(base.identifier), self._request_for(commit), [commit], token)
        reply = self._checked(reply, "commit to", base.identifier)
        return replace(self._state(base.identifier, reply, "commit to"), storage=base.storage)

    def require_transactions(self) -> None:
        if not self.client.offers(f"POST /v1/{{prefix}}/{_TRANSACTIONS}"):
            raise self.no_transactions()

    def commit_together(self, commits: Sequence[TableCommit]) -> list[TableState]:
        reply = self._post_commit(_TRANSACTIONS, {"table-changes": list(map(self._request_for, commits))}, commits)
        if _lacks_route(reply):
            raise self.no_transactions()
        if not reply.ok or reply.text:
            names = " and ".join(commit.base.name for commit in commits)
            raise self.client.failure(reply, f"commit to {names}", changes=True)
        # The answer has no content, and a load that failed now would pass for a commit that did.
        return [commit.base.after(commit.updates) for commit in commits]

    def _request_for(self, commit: TableCommit) -> Json:
        base, requirements, updates = commit
        if needs_every_ref(updates):
            # No requirement can say "and there is no new ref", so look as late as possible, and pin the known ones.
            if self.load_table(base.identifier).metadata.refs != base.metadata.refs:
                raise self.lost_race(base)
            pins = requirements_for(base.metadata, (), base.metadata.refs)
            requirements = [*requirements, *(pin for pin in pins if pin not in requirements)]
        return {
            "identifier": _name(base.identifier),
            "requirements": requirements,
            "updates": one_removal_each(updates),
        }

    def _post_commit(self, path: str, body: Json, commits: Sequence[TableCommit], token: str | None = None) -> Reply:
        reply, base = self.client.request("POST", path, body, token=token, is_commit=True), commits[0].base
        if reply.status == 429:
            self.client.wait(reply, 1)
            said = self.client.quoted(reply)
            raise Busy(f"Catalog {self.name!r} is too busy for a commit to {base.name} ({said}). Try again.")
        if reply.status == 403:
            denial = self._failure(reply, "commit to", base.identifier)
            raise Refused(str(denial), words=self.client.quoted(reply))
        if reply.status not in (400, 409, 422):
            return reply
        # A server checks only the requirements, and calls a stale sequence number or row id a bad request.
        if any(self._has_moved(commit.base) for commit in commits):
            raise self.lost_race(base)
        advice = advice_on_refusal(max((commit.updates for commit in commits), key=len))
        names, said = " and ".join(commit.base.name for commit in commits), self.client.quoted(reply)
        raise Refused(
            f"Catalog {self.name!r} refused the commit to {names}, which no other writer had changed "
            f"({said}). Nothing was written. {advice}",
            words=said,
            may_pass=reply.status == 409,
        )

    def _has_moved(self, base: TableState) -> bool:
        try:
            return self.load_table(base.identifier).metadata_location != base.metadata_location
        except CatalogError:  # the commit loop looks again, with more patience
            return True

    def create_table(self, identifier: Identifier, table: NewTable) -> TableState:
        self._path(identifier)  # refuses a name under which the table could never be loaded
        body = {
            "name": identifier[-1],
            **({"location": absolute_location(table.location)} if table.location else {}),
            "schema": table.schema.to_json(),
            "partition-spec": table.spec.to_json(),
            "write-order": table.sort_order.to_json(),
            "stage-create": False,
            "properties": {**table.properties, "format-version": str(table.format_version)},
        }
        route = f"{self._namespace_path(identifier[:-1])}/tables"
        reply = self.client.request("POST", route, body)
        if reply.status in (400, 422) and not table.location and "location" in reply.message.lower():
            reply = self.client.request("POST", route, body | {"location": self._usual_location(identifier, reply)})
        state = self._added(identifier, reply, "create")
        if state.metadata.format_version < table.format_version:  # the server need not heed the property
            updates = [upgrade_format(table.format_version)]
            return self.commit(state, requirements_for(state.metadata, updates), updates)
        if state.metadata.format_version > table.format_version:
            versions = state.metadata.format_version, table.format_version
            logger.warning("The catalog made %s with format version %d, and not %d.", state.name, *versions)
        return state

    def _usual_location(self, identifier: Identifier, refusal: Reply) -> str:
        """For a server that picks none, as Glue's: below the namespace's location, or else the warehouse's."""
        properties = self.client.request("GET", self._namespace_path(identifier[:-1])).body.get("properties") or {}
        if home := properties.get("location") or properties.get("locationUri"):
            return f"{home.rstrip('/')}/{folder_name(identifier[-1])}"
        if "://" in (warehouse := self.client.settings.get("warehouse", "")):
            return "/".join([warehouse.rstrip("/"), *map(folder_name, identifier)])
        raise CatalogError(
            f"Catalog {self.name!r} needs a location for {dotted(identifier)!r} ({self.client.quoted(refusal)}).",
            Remedy("Give its namespace the property 'location', or create the table with a {}.", Setting("location")),
        )

    def register_table(self, identifier: Identifier, metadata_location: str) -> TableState:
        body = {"name": identifier[-1], "metadata-location": metadata_location}
        reply = self.client.request("POST", f"{self._namespace_path(identifier[:-1])}/register", body)
        if _lacks_route(reply) and reply.error_type != "NotFoundException":  # Java's name for a missing file
            raise self._not_offered("register a table", reply)
        return self._added(identifier, reply, "register")

    def _added(self, identifier: Identifier, reply: Reply, verb: str) -> TableState:
        if self._is_name_taken(identifier, reply):
            raise self.table_exists(identifier)
        if reply.error_type == "NoSuchNamespaceException":
            raise self.no_such_namespace(identifier[:-1])
        return self._state(identifier, reply, verb)

    def _is_name_taken(self, identifier: Identifier, reply: Reply) -> bool:
        """Servers also answer 409 to a location or a property that they do not allow."""
        if reply.status != 409:
            return False
        look = self.client.request("GET", self._path(identifier))
        return look.ok or (not _is_absent(look) and "AlreadyExists" in reply.error_type)

    def rename_table(self, identifier: Identifier, new_identifier: Identifier) -> None:
        self._path(new_identifier)
        body = {"source": _name(identifier), "destination": _name(new_identifier)}
        reply = self.client.request("POST", "tables/rename", body)
        if self._is_name_taken(new_identifier, reply):
            raise self.table_exists(new_identifier)
        if _lacks_route(reply):
            self.load_table(identifier)
            raise self._not_offered("rename a table", reply)
        self._checked(reply, "rename", identifier)

    def drop_table(self, identifier: Identifier) -> None:
        reply = self._drop(identifier, purge=False)
        if reply.status == 400 and "purge" in reply.message.lower():
            raise UnsupportedFeature(
                f"Catalog {self.name!r} does not drop {dotted(identifier)!r} and keep its files "
                f"({self.client.quoted(reply)}). Nothing was changed.",
                Remedy("To lose its data too, use {}.", Setting("purge", True)),
            )
        self._checked(reply, "drop", identifier)

    def drop_for_purge(self, identifier: Identifier) -> bool:
        if (reply := self._drop(identifier, purge=True)).status in (400, 403, 406, 422):  # as Glue and Polaris answer
            return super().drop_for_purge(identifier)
        return self._checked(reply, "drop", identifier).ok

    def _drop(self, identifier: Identifier, purge: bool) -> Reply:
        """Always with the parameter: Lakekeeper takes its absence for true."""
        return self.client.request("DELETE", self._path(identifier), query={"purgeRequested": str(purge).lower()})

    def _not_offered(self, action: str, reply: Reply) -> UnsupportedFeature:
        return UnsupportedFeature(
            f"Catalog {self.name!r} cannot {action} ({self.client.quoted(reply)}). Nothing was changed. Create a new "
            "table, and copy the rows into it."
        )

    def list_tables(self, namespace: Identifier) -> list[Identifier]:
        found = self._pages(f"{self._namespace_path(namespace)}/tables", {}, "identifiers", namespace)
        return sorted({(*namespace, entry["name"]) for entry in found})

    def list_namespaces(self, parent: Identifier) -> list[Identifier]:
        query = {"parent": unquote(self._joined(parent))} if parent else {}
        found = {tuple(levels) for levels in self._pages("namespaces", query, "namespaces", parent)}
        # A server without nested namespaces may ignore `parent`, and a walk down its answers would never end.
        return sorted({levels[: len(parent) + 1] for levels in found if levels[: len(parent)] == parent} - {parent})

    def ensure_namespace(self, namespace: Identifier, properties: Mapping[str, str]) -> None:
        # Look first: a user who may create tables need not be allowed to create namespaces.
        path = self._namespace_path(namespace)
        if (look := self.client.request("GET", path)).ok:
            return
        body = {"namespace": namespace, "properties": dict(properties)}
        reply = self.client.request("POST", "namespaces", body)
        if reply.status in (400, 404) and len(namespace) > 1:  # this server wants the parent first
            self.ensure_namespace(namespace[:-1], {})
            reply = self.client.request("POST", "namespaces", body)
        if reply.ok or reply.status == 409 or look.status == reply.status == 403:  # the next request will tell
            return
        if not self.client.request("GET", path).ok:  # Java's server answers the loser of a race with 500
            raise self.client.failure(reply, f"create the namespace {dotted(namespace)!r}", changes=True)

    def drop_namespace(self, namespace: Identifier) -> None:
        reply = self.client.request("DELETE", self._namespace_path(namespace))
        if reply.status == 409 or reply.error_type == "NamespaceNotEmptyException":
            raise self.namespace_not_empty(namespace)
        if _is_absent(reply):
            raise self.no_such_namespace(namespace)
        if not reply.ok:
            raise self.client.failure(reply, f"drop the namespace {dotted(namespace)!r}", changes=True)

    def _pages(self, path: str, query: Mapping[str, str], key: str, namespace: Identifier) -> Iterator[Any]:
        size = self.client.settings.get("rest-page-size")
        token, seen = "", set()
        while token not in seen:
            seen.add(token)
            paging = {"pageToken": token, "pageSize": size} if size else {"pageToken": token} if token else {}
            reply = self.client.request("GET", path, query={**query, **paging})
            is_flat = "parent" in query and not token and reply.status in (400, 406)  # as Glue and S3 Tables answer
            if is_flat and (reply := self.client.request("GET", self._namespace_path(namespace))).ok:
                return
            if namespace and _is_absent(reply):
                raise self.no_such_namespace(namespace)
            if not reply.ok or reply.text:
                raise self.client.failure(reply, f"list what is in {dotted(namespace) or 'it'}")
            yield from reply.body.get(key) or ()
            if not (token := reply.body.get("next-page-token") or ""):
                return
        raise CatalogError(
            f"Catalog {self.name!r} gave the same page twice while listing, so the listing would never end. See the "
            "catalog server's log."
        )

    def _checked(self, reply: Reply, verb: str, identifier: Identifier) -> Reply:
        if _is_absent(reply):
            raise self.no_such_table(identifier)
        if not reply.ok:
            raise self._failure(reply, verb, identifier)
        return reply

    def _failure(self, reply: Reply, verb: str, identifier: Identifier) -> IcebergError:
        return self.client.failure(reply, f"{verb} {dotted(identifier)!r}", changes=verb != "load")

    def _state(self, identifier: Identifier, reply: Reply, verb: str) -> TableState:
        try:
            metadata, location = TableMetadata.from_json(reply.body["metadata"]), reply.body["metadata-location"]
            grant = Grant.from_json(reply.body)
            if not reply.ok or not location:
                raise ValueError
        except (KeyError, TypeError, ValueError, AttributeError):
            raise_alone(self._failure(reply, verb, identifier))
        settings, access = self.client.settings, TableAccess(grant, partial(self._renew, identifier))
        if PLANNING_MODE in grant.config:
            settings = {**settings, PLANNING_MODE: grant.config[PLANNING_MODE]}
        signer = RemoteSigner(self, self._path(identifier), access) if grant.asks_for_signing(settings) else None
        storage = Storage(settings, access if grant.config or grant.credentials else None, signer)
        return TableState(identifier, metadata, location, storage)

    def _renew(self, identifier: Identifier, old: Grant) -> Grant:
        """Not every server has the credentials endpoint, but any gives new ones with the table."""
        if old.has_only_scoped_credentials:  # which is all that the endpoint renews
            reply = self.client.request("GET", f"{self._path(identifier)}/credentials", token=old.config.get("token"))
            if reply.ok and reply.body.get("storage-credentials"):
                with contextlib.suppress(KeyError, TypeError, AttributeError):
                    return Grant.from_json(reply.body, old.config)
        self._loaded.pop(identifier, None)  # an answer of 304 would bring none
        try:
            storage = self.load_table(identifier).storage
        except NoSuchTable:  # a purge deletes files after the drop
            return old
        access = storage.signer.access if isinstance(storage.signer, RemoteSigner) else storage.vended
        return access.grant if isinstance(access, TableAccess) else Grant.from_json({})

    def _path(self, identifier: Identifier) -> str:
        return f"{self._namespace_path(identifier[:-1])}/tables/{_segment(identifier[-1])}"

    def _namespace_path(self, namespace: Identifier) -> str:
        return f"namespaces/{self._joined(namespace)}"

    def _joined(self, namespace: Identifier) -> str:
        separator = self.client.settings.get("namespace-separator", "%1F")
        if any(unquote(separator) in level for level in namespace):
            raise InvalidArgument(
                f"A level of the namespace {namespace!r} holds {unquote(separator)!r}, which separates levels in "
                "this catalog. Rename it."
            )
        return separator.join(map(_segment, namespace))


def _segment(name: str) -> str:
    if name in (".", ".."):
        raise InvalidArgument(f"{name!r} cannot be a name in a REST catalog, since URLs give it a meaning. Rename it.")
    return quote(name, safe="")


def _name(identifier: Identifier) -> Json:
    return {"namespace": identifier[:-1], "name": identifier[-1]}


def _is_absent(reply: Reply) -> bool:
    """A gateway's own 404 page says nothing of the table, and must not be taken for its absence."""
    return reply.status == 404 and bool(reply.body) and reply.error_type != "NoSuchWarehouseException"


def _lacks_route(reply: Reply) -> bool:
    """For a table that is known to exist. Some servers answer 404 to a route that they do not have."""
    return reply.status in (405, 406, 501) or (reply.status == 404 and not reply.error_type.startswith("NoSuch"))
