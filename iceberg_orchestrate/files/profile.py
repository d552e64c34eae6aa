"""What a pass over a column shows: the type that holds all its values, and how it writes numbers and dates."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..spec.arrow_types import member_names
from . import numbers, times
from .chunks import Cells, Misfit, by_key
from .numbers import all_match, any_match, characters, matches
from .options import NUMERIC_DATE_FORMATS, ReadOptions
from .times import cast_text

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "Null", "None", "NaT", "\\N")
MAX_STRUCT_FIELDS = 1000
ITEM = "[]"  # in a path, the items of a list or the values of a map
_ANY_NUMBER = f"{numbers.pattern('.')}|{numbers.pattern(',')}"
# Written like a number, but reading it as one would lose something: 00123, +4930123, 555 010 200, 231E13, an address.
_CODE = r"[-+]?0\d.*|\+\d{7,}|\d+( \d+){2,}|\d\d+[eE]\d+|[12]?\d?\d(\.[12]\d\d){3}"
_LONG = r"[-+]?[0.,]*[1-9]([^\deE]?\d){16,}[^\deE]?[1-9][^eE]*"  # more digits than a double keeps
_TYPES: dict[frozenset[str], pa.DataType] = {
    frozenset(kinds.split()): target
    for kinds, target in {
        "bool": pa.bool_(),
        "int": pa.int64(),
        "int wide": pa.int64(),
        "float": pa.float64(),
        "int float": pa.float64(),
        "time": pa.time64("us"),
        "date": pa.date32(),
    }.items()
}


def present(text: pa.Array, options: ReadOptions) -> pa.Array:
    """The text of a column that is not itself text: trimmed, and null wherever it says that a value is missing."""
    content = characters(text)
    if not content.isascii() or any(space in content for space in (b" ", b"\t", b"\n", b"\r")):
        text = pc.utf8_trim_whitespace(text)
    markers = pa.array(["", *(MISSING if options.null_values is None else options.null_values)])
    missing = pc.is_in(text, markers)
    return pc.if_else(missing, pa.scalar(None, pa.string()), text) if missing.true_count else text


@dataclass
class Profile:
    kinds: set[str] = field(default_factory=set)
    proven: list[str] = field(default_factory=list)  # decimal marks and date orders that some value needs
    marks: set[str] = field(default_factory=set)  # the points and commas seen in numbers
    children: dict[str, Profile] = field(default_factory=dict)
    filled: bool = False

    def child(self, key: str) -> Profile:
        return self.children.setdefault(key, Profile())

    def proof(self, choices: Iterable[str]) -> list[str]:
        return [choice for choice in self.proven if choice in choices]

    def observe(self, cells: Cells, options: ReadOptions, *, typed_text: bool, declared: bool) -> None:
        """`typed_text`: the format tells text from numbers, as JSON does. `declared`: the table gives the type."""
        nested: dict[str, Cells] = {}
        if isinstance(cells, list):
            texts, nested = self._observe_values(cells)
            cells = pa.array(texts, pa.string())
        if cells.null_count < len(cells):
            self.filled = True
            if pa.types.is_string(cells.type):
                self._observe_text(cells, options, typed_text=typed_text, declared=declared)
            elif pa.types.is_struct(cells.type):
                self.kinds.add("struct")
                nested = dict(zip(member_names(cells.type), cells.flatten(), strict=True))
            elif pa.types.is_list(cells.type):
                self.kinds.add("list")
                nested = {ITEM: cells.flatten()}
            else:
                self.kinds |= {"bool"} if pa.types.is_boolean(cells.type) else _kinds_of(cells)
        for key, items in nested.items():
            self.child(key).observe(items, options, typed_text=typed_text, declared=declared)

    def _observe_values(self, cells: list[Any]) -> tuple[list[Any], dict[str, Cells]]:
        """Note the numbers and truth values. Returns the strings, and what lies within lists and objects."""
        classes = set(map(type, cells)) - {type(None)}
        self.filled |= bool(classes)
        texts: list[Any] = []
        nested: dict[str, Cells] = {}
        for cls in classes:
            values: list[Any] = cells if len(classes) == 1 else [v for v in cells if type(v) is cls]
            if cls is str:
                texts = values
            elif cls is bytes:
                self.kinds |= _number_kinds(pa.array(values, pa.string()).drop_null(), ".")
            elif cls is bool:
                self.kinds.add("bool")
            elif cls is list:
                self.kinds.add("list")
                nested[ITEM] = list(chain.from_iterable(filter(None, values)))
            else:
                self.kinds.add("struct")
                if len({*self.children, *chain.from_iterable(filter(None, values))}) > MAX_STRUCT_FIELDS:
                    self.kinds.add("text")  # the keys are data, so the objects stay JSON text
                else:
                    nested |= by_key(values)
        return texts, nested

    def _observe_text(self, text: pa.Array, options: ReadOptions, *, typed_text: bool, declared: bool) -> None:
        if "text" in self.kinds and not declared:
            return
        repeats = len(text[:1000].unique()) < 800
        text = present(text.unique() if repeats else text, options).drop_null()
        if not len(text):
            return
        if declared:
            self._prove_marks(text)
            self._prove_orders(text)
        elif not typed_text and (kinds := self._as_numbers(text, options)):
            self.kinds |= kinds
        elif not typed_text and all_match(text[:1], "(?i:true|false)") and all_match(text, "(?i:true|false)"):
            self.kinds.add("bool")
        else:
            self.kinds |= self._as_times(text, options) or {"text"}

    def _prove(self, needs: dict[str, pa.Array]) -> None:
        """Record each choice that some value needs, the earliest first."""
        firsts = {choice: pc.index(mask, True).as_py() for choice, mask in needs.items() if mask.true_count}
        self.proven += [choice for choice in sorted(firsts, key=firsts.__getitem__) if choice not in self.proven]

    def _prove_marks(self, text: pa.Array) -> None:
        if re.search(b"[.,]", characters(text)):
            point, comma = (matches(text, numbers.pattern(mark)) for mark in ".,")
            self._prove({".": pc.and_not(point, comma), ",": pc.and_not(comma, point)})

    def _prove_orders(self, text: pa.Array) -> None:
        large, small, year = r"(1[3-9]|2\d|3[01])", r"(0?[1-9]|1[0-2])", r"\d{4}(\D.*)?"
        forms = {"dmy": (large, small, year), "mdy": (small, large, year)}
        self._prove({order: matches(text, "[-/.]".join(form)) for order, form in forms.items()})

    def _as_numbers(self, text: pa.Array, options: ReadOptions) -> set[str]:
        content = characters(text)
        if not content.translate(None, b"0123456789-.e") and (kinds := self._as_plain_numbers(text, content, options)):
            return kinds
        if not all_match(text[:1], _ANY_NUMBER) or any_match(text, _CODE):
            return set()
        fitting = [mark for mark in options.decimal or ".," if all_match(text, numbers.pattern(mark))]
        if not fitting:
            return set()
        self.marks |= {mark for mark in ".," if mark.encode() in content}
        if len(fitting) == 1 and fitting[0] not in self.proven:
            self.proven.append(fitting[0])
        # Where both marks fit, the values are short, and `resolved_kinds` makes floats of them if need be.
        grouping = "," if b"," in content else "."
        return _number_kinds(text, fitting[0] if len(fitting) == 1 else numbers.OTHER_MARK[grouping])

    def _as_plain_numbers(self, text: pa.Array, content: bytes, options: ReadOptions) -> set[str]:
        """The common case of `_as_numbers`, with patterns tried only on the few values that could match them."""
        first_proven = next(iter(self.proven), None)
        if b"." in content and (options.decimal or first_proven) != ".":
            self._prove_marks(text[:1000])
            if options.decimal or self.proven != ["."]:
                return set()
        values = numbers.parse_plain(text, pa.float64() if b"." in content or b"e" in content else pa.int64())
        if values is None:
            return set()
        unsigned = pc.ascii_ltrim(text, "-") if b"-" in content else text
        suspect = pc.and_not(pc.starts_with(unsigned, "0"), pc.starts_with(unsigned, "0."))
        suspect = pc.or_(suspect, pc.match_substring(text, "e")) if b"e" in content else suspect
        if any_match(text.filter(suspect), _CODE):
            return {"text"}
        self.marks |= {"."} if b"." in content else set()
        return _kinds_of(values, text)

    def _as_times(self, text: pa.Array, options: ReadOptions) -> set[str]:
        is_pattern = options.date_format not in (None, *NUMERIC_DATE_FORMATS)
        if not is_pattern and (kinds := _iso_kinds(text)):
            return kinds
        if not is_pattern and any_match(text, r"\d+|\D*"):
            return set()
        try:
            if all_match(text[:1], times.CLOCK):
                # Without seconds, 3:16 is as likely a score, a verse or a duration.
                times.parse_time(text, pa.time64("us"))
                return {"time"} if all_match(text, r"\d\d:.*|.*:.*:.*|.*[Mm]") else set()
            self._prove_orders(text)
            order = times.given_order(options) or next(iter(self.proof(("dmy", "mdy"))), "dmy")
            local, zone = times.split_moment(text, options, lambda: order)
            fine = any_match(local, r".*\.\d{7,}")
            cast_text(local, pa.timestamp("ns" if fine else "us"))
        except (Misfit, pa.ArrowInvalid):
            return set()
        zoned = pc.not_equal(zone, "")
        clock = any_match(text, r".*\d:\d.*") or not all_match(local, ".*T00:00:00")
        found = {"zoned": zoned.true_count, "naive" if clock else "date": zoned.false_count, "fine": fine}
        return {kind for kind, count in found.items() if count}

    def resolved_kinds(self, mark: str, sure: bool) -> set[str]:
        """The kinds of value, once the file's decimal mark is known."""
        if len(self.proof(".,")) > 1 or len(self.proof(("dmy", "mdy"))) > 1:
            return {"text"}
        return self.kinds | ({"float"} if mark in self.marks or (self.marks and not sure) else set())


def odd_one_out(cells: Cells, options: ReadOptions) -> tuple[int, str] | None:
    """The first value that is plainly no number or date, in a column where most could be."""
    if isinstance(cells, list):
        cells = pa.array([str(cell) if isinstance(cell, bool) else cell for cell in cells], pa.string())
    text = present(cells, options)
    usual = matches(text, rf"{_ANY_NUMBER}|\d[\d.,:/ TZ+-]*")
    if not 0 < usual.false_count < usual.true_count:
        return None
    index = pc.index(usual, False).as_py()
    return index, text[index].as_py()


def _iso_kinds(text: pa.Array) -> set[str]:
    for kind, target in (("date", pa.date32()), ("naive", pa.timestamp("us")), ("zoned", pa.timestamp("us", "UTC"))):
        try:
            text[:1].cast(target)
            cast_text(text, target)
        except pa.ArrowInvalid:
            continue
        return {kind}
    return set()


def _number_kinds(text: pa.Array, mark: str) -> set[str]:
    """Numbers that neither a long nor a double keeps are text."""
    whole = not any(letter in characters(text) for letter in f"{mark}eEnN".encode())
    target = pa.int64() if whole else pa.float64()
    try:
        values = numbers.parse_plain(text, target) if mark == "." else None
        values = numbers.parse_number(text, target, mark) if values is None else values
    except Misfit:
        return {"text"}
    return _kinds_of(values, text)


def _kinds_of(values: pa.Array, text: pa.Array | None = None) -> set[str]:
    """Whole numbers are "wide" too if a double would round them."""
    wide = any(abs(extreme) >= 2**53 for extreme in pc.min_max(values).as_py().values())
    if pa.types.is_integer(values.type):
        return {"int", "wide"} if wide else {"int"}
    if text is None:
        return {"float"}
    long = text.filter(pc.greater(pc.binary_length(pc.ascii_ltrim(text, "-0.")), 17))
    return {"text"} if any_match(long, _LONG) or (wide and any_match(text, r"-?\d{16,}")) else {"float"}


def scalar_type(kinds: set[str], options: ReadOptions) -> pa.DataType:
    """The type that holds values of all these kinds."""
    if kinds & {"naive", "zoned"} and kinds <= {"naive", "zoned", "date", "fine"}:
        return pa.timestamp("ns" if "fine" in kinds else "us", "UTC" if "zoned" in kinds or options.timezone else None)
    return _TYPES.get(frozenset(kinds), pa.string())
