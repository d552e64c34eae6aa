"""What a pass over a column shows: the type that holds all its values, and how it writes numbers and dates."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from iceberg_orchestrate.files import numbers, times
from iceberg_orchestrate.files.chunks import MAX_COLUMNS, Cells, Misfit
from iceberg_orchestrate.files.json_records import by_key
from iceberg_orchestrate.files.numbers import all_match, any_match, characters, matches
from iceberg_orchestrate.files.options import NUMERIC_DATE_FORMATS, ReadOptions

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "Null", "None", "NaT", "\\N", "-")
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
        if not isinstance(cells, list):
            self._observe_text(cells, options, typed_text=False, declared=declared)
            return
        classes = set(map(type, cells)) - {type(None)}
        self.filled |= bool(classes)
        for cls in classes:
            values: list[Any] = cells if len(classes) == 1 else [v for v in cells if type(v) is cls]
            nested: dict[str, list[Any]] = {}
            if cls is str:
                self._observe_text(pa.array(values, pa.string()), options, typed_text=typed_text, declared=declared)
            elif cls is bytes:
                self.kinds |= _number_kinds(pa.array(values, pa.string()).drop_null(), ".")
            elif cls is bool:
                self.kinds.add("bool")
            elif cls is list:
                self.kinds.add("list")
                nested = {ITEM: list(chain.from_iterable(filter(None, values)))}
            else:
                self.kinds.add("struct")
                if len({*self.children, *chain.from_iterable(filter(None, values))}) > MAX_COLUMNS // 10:
                    self.kinds.add("text")  # the keys are data, so the objects stay JSON text
                else:
                    nested = by_key(values)
            for key, items in nested.items():
                self.child(key).observe(items, options, typed_text=typed_text, declared=declared)

    def _observe_text(self, text: pa.Array, options: ReadOptions, *, typed_text: bool, declared: bool) -> None:
        self.filled |= text.null_count < len(text)
        if "text" in self.kinds and not declared:
            return
        text = present(text.unique(), options).drop_null()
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
        content = characters(text)
        if marks := {mark for mark in ".," if mark.encode() in content}:
            self.marks |= marks
            point, comma = (matches(text, numbers.pattern(mark)) for mark in ".,")
            self._prove({".": pc.and_not(point, comma), ",": pc.and_not(comma, point)})

    def _prove_orders(self, text: pa.Array) -> None:
        large, small, year = r"(1[3-9]|2\d|3[01])", r"(0?[1-9]|1[0-2])", r"\d{4}(\D.*)?"
        forms = {"dmy": (large, small, year), "mdy": (small, large, year)}
        self._prove({order: matches(text, "[-/.]".join(form)) for order, form in forms.items()})

    def _as_numbers(self, text: pa.Array, options: ReadOptions) -> set[str]:
        if not all_match(text[:1], _ANY_NUMBER) or any_match(text, _CODE):
            return set()
        content = characters(text)
        if not content.translate(None, b"0123456789-") and numbers.parse_plain(text, pa.int64()) is not None:
            return _number_kinds(text, ".")
        fitting = [mark for mark in options.decimal or ".," if all_match(text, numbers.pattern(mark))]
        if not fitting:
            return set()
        self.marks |= {mark for mark in ".," if mark.encode() in content}
        if len(fitting) == 1 and fitting[0] not in self.proven:
            self.proven.append(fitting[0])
        # Where both marks fit, the values are short, and `resolved_kinds` makes floats of them if need be.
        grouping = "," if b"," in content else "."
        return _number_kinds(text, fitting[0] if len(fitting) == 1 else numbers.OTHER_MARK[grouping])

    def _as_times(self, text: pa.Array, options: ReadOptions) -> set[str]:
        is_pattern = options.date_format not in (None, *NUMERIC_DATE_FORMATS)
        if not is_pattern and any_match(text, r"[\d.]{5,7}|\d+|\D*"):
            return set()
        try:
            if all_match(text[:1], times.CLOCK):
                # Without seconds, 3:16 is as likely a score, a verse or a duration.
                times.parse_time(text, pa.time64("us"))
                return {"time"} if all_match(text, r"\d\d:.*|.*:.*:.*|.*[Mm]") else set()
            if not is_pattern and re.match(r"\d{4}-", text[0].as_py()) and (kinds := _iso_kinds(text)):
                return kinds
            times.split_moment(text[:1], options, lambda: options.date_order or _either(text[0].as_py()))
            self._prove_orders(text)
            order = options.date_order or next(iter(self.proof(("dmy", "mdy"))), "dmy")
            local, zone = times.split_moment(text, options, lambda: order)
            fine = any_match(local, r".*\.\d{7,}")
            local.cast(pa.timestamp("ns" if fine else "us"))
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


def _either(date: str) -> str:
    found = re.match(times.DAY_OR_MONTH_FIRST, date)
    return "mdy" if found and int(found[2]) > 12 else "dmy"


def _iso_kinds(text: pa.Array) -> set[str]:
    for kind, target in (("date", pa.date32()), ("naive", pa.timestamp("us")), ("zoned", pa.timestamp("us", "UTC"))):
        try:
            text[:1].cast(target)
            text.cast(target)
        except pa.ArrowInvalid:
            continue
        return {kind}
    return set()


def _number_kinds(text: pa.Array, mark: str) -> set[str]:
    """Whole numbers are "wide" too if a double would round them. Numbers that no type keeps exactly are text."""
    whole = not any(letter in characters(text) for letter in f"{mark}eEnN".encode())
    target = pa.int64() if whole else pa.float64()
    try:
        values = numbers.parse_plain(text, target) if mark == "." else None
        values = numbers.parse_number(text, target, mark) if values is None else values
    except Misfit:
        return {"text"}
    extremes = pc.min_max(values).as_py().values()
    wide = any(abs(extreme) >= 2**53 for extreme in extremes)
    if whole:
        return {"int", "wide"} if wide else {"int"}
    long = text.filter(pc.greater(pc.binary_length(text), 15))
    return {"text"} if any_match(long, _LONG) or (wide and any_match(long, r"-?\d+")) else {"float"}


def scalar_type(kinds: set[str], options: ReadOptions) -> pa.DataType:
    """The type that holds values of all these kinds."""
    if kinds & {"naive", "zoned"} and kinds <= {"naive", "zoned", "date", "fine"}:
        return pa.timestamp("ns" if "fine" in kinds else "us", "UTC" if "zoned" in kinds or options.timezone else None)
    return _TYPES.get(frozenset(kinds), pa.string())
