"""Text in any encoding, as blocks of valid UTF-8."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from ..errors import Remedy, Setting, UnreadableFile

BLOCK_BYTES = 4 << 20
DAMAGE = "surrogateescape"  # how bytes that are not UTF-8 are kept in text
DAMAGED = re.compile("[\udc80-\udcff]")
NOT_UTF8 = "The row has bytes that are not UTF-8."
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Western text has an accent here and there. A run of high bytes is another script, and a valid UTF-8 pair
# means that the file is UTF-8 with some damage.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{3}")
_UTF8_PAIR = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


def count_lines(data: bytes) -> int:
    """Line ends of any kind. NumPy counts several times faster than `bytes.count`."""
    codes = np.frombuffer(data, np.uint8)
    ends = codes == ord("\n")
    if b"\r" in data:
        ends |= (codes == ord("\r")) & ~np.append(ends[1:], False)
    return int(np.count_nonzero(ends))


def utf8_blocks(stream: IO[bytes], name: str, encoding: str | None, *, keeps_damage: bool = False) -> Iterator[bytes]:
    """Blocks that end between characters, without a byte-order mark.

    With `keeps_damage`, invalid bytes in a file that is plainly UTF-8 are handed on, as they cannot hide a line end.
    """
    block = stream.read(BLOCK_BYTES)
    encoding = encoding or _evident_encoding(block)
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
    if keeps_damage and encoding and codecs.lookup(encoding).name.startswith("utf-8"):
        decoder = codecs.getincrementaldecoder("utf-8")(DAMAGE)
    western, lines, first = False, 0, True
    while True:
        try:
            if encoding is None and block.isascii():
                data = block
            else:
                if encoding is None:  # the first byte beyond ASCII decides, however late it comes
                    block += stream.read(3)
                    western = not (_UTF8_PAIR.search(block) or _is_utf8(block, final=len(block) < BLOCK_BYTES))
                    encoding = "cp1252" if western else "utf-8"
                    is_lenient = keeps_damage and not western and _is_mostly_utf8(block)
                    decoder = codecs.getincrementaldecoder(encoding)(DAMAGE if is_lenient else "strict")
                if western and (odd := _NOT_WESTERN.search(block) or _UTF8_PAIR.search(block)):
                    raise UnicodeDecodeError("cp1252", block, odd.start(), odd.end(), "")
                data = decoder.decode(block, final=not block).encode(errors=decoder.errors)
        except UnicodeError as error:
            before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            line = lines + 1 + (count_lines(before) if isinstance(before, bytes) else 0)
            raise UnreadableFile(
                f"{name}, line {line}: the text is not {'UTF-8 or Windows-1252' if western else encoding}.",
                Remedy(
                    "Set {} to the one that the file was saved in, such as cp1251 or shift_jis.", Setting("encoding")
                ),
            ) from error
        if not block and not data:
            return
        yield data.removeprefix(codecs.BOM_UTF8) if first else data
        lines, first = lines + count_lines(data), False
        block = stream.read(BLOCK_BYTES)


def _evident_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # UTF-16 without a mark: the high byte of an ASCII character is zero. Later NULs may be data.
    if re.match(rb"([^\0]\0){2}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[^\0]){2}", start) else None


def _is_utf8(block: bytes, *, final: bool) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(block, final)
    except UnicodeDecodeError:
        return False
    return True


def _is_mostly_utf8(block: bytes) -> bool:
    """Text in another encoding has a valid character here and there, by chance."""
    valid = block.decode(errors="ignore")
    return len(valid) - len(valid.encode("ascii", "ignore")) >= len(block) - len(valid.encode())
