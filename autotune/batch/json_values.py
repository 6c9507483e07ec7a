"""Any stream of JSON values: one on each line, pretty-printed, or in arrays, which are never held whole.

Python's own parser takes what Python's own writer leaves in datasets: integers of any length, and NaN.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TextIO

from autotune.batch import text
from autotune.errors import AutotuneError

_PIECE = 2**16
# A value that ends or fails this near the end of what has been read may only be cut short.
_MARGIN = 16
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


class _Reader:
    def __init__(self, file: TextIO) -> None:
        self._file, self._held, self._at = file, "", 0
        self.line = 1

    def _read_more(self) -> bool:
        self._held, self._at = self._held[self._at :], 0
        if len(self._held) > text.MAX_RECORD:
            raise text.too_long(self.line)
        piece = self._file.read(max(_PIECE, min(len(self._held), text.MAX_RECORD + 1 - len(self._held))))
        text.require_utf8(piece, self.line + self._held.count("\n"))
        self._held += piece
        return bool(piece)

    def _move_to(self, end: int) -> None:
        self.line += self._held.count("\n", self._at, end)
        self._at = end

    def peek(self) -> str:
        """The next character that is not a space. Empty at the end."""
        while True:
            self._move_to(_SPACE.match(self._held, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            start = self._at
            try:
                value, end = _DECODER.raw_decode(self._held, start)
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._held) - _MARGIN or error.msg.startswith("Unterminated")
                if not (cut and self._read_more()):
                    raise ValueError(f"{error.msg.removesuffix(' at')}, column {error.colno}") from None
            else:
                if end < len(self._held) - _MARGIN or not self._read_more():
                    self._move_to(self._at + end - start)
                    return value


def _items(reader: _Reader) -> Iterator[Any]:
    """Of an array whose bracket has been read."""
    if reader.take("]"):
        return
    yield reader.value()
    while not reader.take("]"):
        if not reader.take(","):
            raise ValueError("Expecting ',' or ']'")
        yield reader.value()


def json_records(file: BinaryIO, is_part: Callable[[Any], bool]) -> text.Records:
    """An array holds requests, unless its first item `is_part` of one, as a message is."""
    with text.as_text(file) as opened:
        reader, count, where = _Reader(opened), 0, ""
        try:
            while reader.peek():
                where = f"line {reader.line}"
                if not reader.take("["):
                    if not isinstance(value := reader.value(), dict | str):
                        raise AutotuneError(f'{where}: it is not an object; write it like {{"prompt": "Hello"}}.')
                    yield where, value
                    continue
                items = _items(reader)
                for number, item in enumerate(items):
                    if not number and is_part(item):
                        yield where, [item, *items]
                    else:
                        yield f"item {(count := count + 1)}", item
                        where = f"item {count + 1}"
        except (ValueError, RecursionError) as error:
            raise AutotuneError(f"{where}: it is not valid JSON ({error!s:.100}); repair it.") from error
