"""A file's text, in constant memory."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

from autotune.errors import AutotuneError
from autotune.sizes import MIB

MAX_RECORD = 64 * MIB
"""Characters in a line, a cell or a JSON value."""

Records = Iterator[tuple[str, Any]]
"""Each with its place, such as `line 3`."""


@contextlib.contextmanager
def as_text(file: BinaryIO) -> Iterator[TextIO]:
    """From its start. The file stays open."""
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape")
    try:
        yield text
    finally:
        if not file.closed:
            text.detach()


def require_utf8(text: str, first_line: int) -> None:
    if found := re.search("[\0\udc80-\udcff]", text):
        number = first_line + text.count("\n", 0, found.start())
        raise AutotuneError(f"line {number}: it is not UTF-8 text; save the file as UTF-8.")


def too_long(number: int) -> AutotuneError:
    return AutotuneError(f"line {number}: it is over {MAX_RECORD // MIB} MiB; put one request on each line.")


def lines(file: BinaryIO) -> Iterator[str]:
    """With their ends, which are all `\\n`."""
    with as_text(file) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD), ""), 1):
            if len(line) == MAX_RECORD:
                raise too_long(number)
            require_utf8(line, number)
            yield line


def plain_lines(file: BinaryIO) -> Records:
    for number, line in enumerate(lines(file), 1):
        if line.strip():
            yield f"line {number}", line.removesuffix("\n").removeprefix("\ufeff")
