"""An untyped file: its chunks, and what a whole pass over them has shown."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import pyarrow as pa

from .chunks import Chunk, Screen, check_width, log, read_ahead, shown
from .layout import match_names
from .options import ReadOptions
from .profile import ITEM, Profile, odd_one_out, scalar_type
from .times import given_order

Path = tuple[str, ...]


@dataclass
class TextFile:
    name: str
    read: Callable[[Screen | None], Generator[Chunk]]
    is_json: bool
    table: pa.Schema
    options: ReadOptions
    names: list[str] = field(default_factory=list)
    first_names: frozenset[str] | None = None  # those of the first chunk with rows
    profile: Profile | None = None
    proven: set[str] = field(default_factory=set)  # the decimal marks and date orders that some column needs
    kept: deque[Chunk] | None = None  # the first pass's chunks, if they fitted in memory
    usual_mark: str = "."
    read_with_point: set[Path] = field(default_factory=set)  # columns whose points were taken at face value
    new_screen: Callable[[TextFile], Screen] | None = None  # for each pass, if bad rows are set aside
    new_keys: set[str] | None = None  # if set, keys that a struct lacks are noted here and not refused

    def prepare(self, memory: int) -> int:
        """Learn the columns, by a first pass if the table does not type them all. Returns the memory kept."""
        if not self.is_json and self.table:
            with closing(self.read(self.new_screen and self.new_screen(self))) as chunks:
                first = next(chunks)
            self._note(first)
            if set(match_names(self.names, self.table.names).values()) <= set(self.table.names):
                return 0
        used = self.survey(memory)
        if self.new_screen and self.is_json and self._was_screened_too_early():
            return self.survey(memory)
        return used

    def _was_screened_too_early(self) -> bool:
        """Whether a key came late that the rows before it need too, or that takes another key's column."""
        matched = match_names(self.names, self.table.names)
        required = {
            name for name, column in matched.items() if column in [f.name for f in self.table if not f.nullable]
        }
        is_taken = any(match_names([name], self.table.names)[name] != column for name, column in matched.items())
        return is_taken or not required <= (self.first_names or set())

    def _pass(self) -> Iterator[Chunk]:
        screen = self.new_screen and self.new_screen(self)
        chunks = read_ahead(self.read(screen))
        return map(screen, chunks) if screen and not self.is_json else chunks  # JSON's reader screens its own

    def _note(self, chunk: Chunk) -> None:
        if chunk.header.below_title and not self.names:
            log.warning("%s: the header is on line %d; the lines above are not loaded.", self.name, chunk.header.line)
        self.names = list(dict.fromkeys([*self.names, *chunk.columns]))
        if chunk.rows and self.first_names is None:
            self.first_names = frozenset(chunk.columns)
        self.usual_mark = "," if chunk.delimiter == ";" else "."
        check_width(self.name, len(self.names))

    def survey(self, memory: int = 0) -> int:
        profile, used, unnamed = Profile(), 0, frozenset[str]()
        kept: deque[Chunk] = deque()
        chunks = self._pass()
        if self.new_screen and self.is_json:  # this pass may find other rows bad than the last
            self.names = []
        for chunk in chunks:
            self._note(chunk)
            matched = match_names(self.names, self.table.names)
            for name in chunk.columns:
                column, declared = profile.child(name), self.table.get_field_index(matched[name]) >= 0
                if not (declared and pa.types.is_string(self.table.field(matched[name]).type)):
                    self._observe(column, chunk, name, declared)
            used, unnamed = used + chunk.memory, chunk.header.unnamed
            kept.append(chunk)
            if used > memory:
                kept.clear()
        self.names = [name for name in self.names if name not in unnamed or profile.children[name].filled]
        self.proven = {choice for c in profile.children.values() if "text" not in c.kinds for choice in c.proven}
        self.profile, self.kept = profile, kept if used <= memory else None
        return used if used <= memory else 0

    def _observe(self, column: Profile, chunk: Chunk, name: str, declared: bool) -> None:
        cells, was_text = chunk.columns[name], "text" in column.kinds
        column.observe(cells, self.options, typed_text=self.is_json, declared=declared)
        surprise = "text" in column.kinds and not (was_text or self.is_json or name in self.options.text_columns)
        if surprise and (odd := odd_one_out(cells, self.options)):
            message = "%s, column %s: %s is unlike the numbers or dates around it, so the column is read as text."
            log.warning(message, chunk.place(odd[0]), shown(name), shown(odd[1]))

    def chunks(self) -> Iterator[Chunk]:
        kept, self.kept = self.kept, None
        return self._pass() if kept is None else (kept.popleft() for _ in range(len(kept)))

    def _proven(self, path: Path, choices: Sequence[str]) -> tuple[list[str], set[str]]:
        """What this column's values prove, and what the file's other columns do."""
        if self.profile is None:
            self.survey()
        assert self.profile is not None
        column = self.profile
        for key in path:
            column = column.children.get(key) or Profile()
        return column.proof(choices), self.proven.intersection(choices)

    def date_order(self, path: Path) -> str | None:
        if given := given_order(self.options):
            return given
        own, others = self._proven(path, ("dmy", "mdy"))
        return own[0] if own else others.pop() if len(others) == 1 else None

    def decimal_mark(self, path: Path) -> tuple[str, bool]:
        """The mark, and whether it is so sure that the other one may be read as a thousands separator."""
        if self.options.decimal:
            return self.options.decimal, True
        own, others = self._proven(path, ".,")
        if path in self.read_with_point:
            return ".", (own[:1] or list(others)) == ["."]
        if own:
            return own[0], True
        if len(others) == 1:
            mark = others.pop()
            return mark, mark in (".", self.usual_mark)
        return self.usual_mark, False

    def assumes_point(self) -> bool:
        """Whether numbers may be read as a program writes them, without a pass to see how this file does."""
        return self.options.decimal == "." or not (self.options.decimal or self.profile or self.usual_mark == ",")


Sighting = tuple[TextFile, Path, Profile]


def infer_type(sightings: Sequence[Sighting], declared: pa.DataType | None, options: ReadOptions) -> pa.DataType:
    """The type of a column seen in these files. A declared type stays, but its structs gain the files' other keys."""

    def below(key_of: Callable[[Profile], str | None]) -> list[Sighting]:
        keys = [(file, path, profile, key_of(profile)) for file, path, profile in sightings]
        return [(file, (*path, key), p.children[key]) for file, path, p, key in keys if key in p.children]

    if declared is None:
        kinds = {kind for file, path, p in sightings for kind in p.resolved_kinds(*file.decimal_mark(path))}
        if kinds == {"list"}:
            return pa.list_(infer_type(below(lambda _: ITEM), None, options))
        if kinds != {"struct"} or not any(profile.children for _, _, profile in sightings):
            return scalar_type(kinds, options)
    elif pa.types.is_list(declared) or pa.types.is_large_list(declared):
        item = infer_type(below(lambda _: ITEM), declared.value_type, options)
        return declared if item == declared.value_type else pa.list_(declared.value_field.with_type(item))
    elif not pa.types.is_struct(declared):
        return declared
    fields = {member.name: member for member in declared or ()}
    members: dict[str, list[Sighting]] = {name: [] for name in fields}
    for file, path, profile in sightings:
        for key, name in match_names(profile.children if "struct" in profile.kinds else (), fields).items():
            members.setdefault(name, []).append((file, (*path, key), profile.children[key]))
    return pa.struct(
        fields[name].with_type(infer_type(seen, fields[name].type, options))
        if name in fields
        else pa.field(name, infer_type(seen, None, options))
        for name, seen in members.items()
    )
