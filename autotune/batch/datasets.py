"""Reading requests from JSONL, a JSON array, plain text or Parquet, in constant memory."""

import codecs
import contextlib
import hashlib
import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, Self

from autotune.batch.requests import COLUMNS, Request, make_request
from autotune.errors import AutotuneError, first_line, require_extra
from autotune.sizes import MIB

MAX_LINE = 64 * MIB
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".xls", ".gz", ".zst", ".zip", ".arrow", ".docx", ".pdf")
_NAMES_A_COLUMN = re.compile(rf'\{{.*"({"|".join(COLUMNS)})"\s*:', re.IGNORECASE)

Records = Iterator[tuple[str, Any]]


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _lines(file: BinaryIO) -> Iterator[tuple[str, str]]:
    text = io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape")
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise AutotuneError(f"line {number}: it is over {MAX_LINE // MIB} MiB; put one request on each line.")
            if re.search("[\0\udc80-\udcff]", line):
                raise AutotuneError(f"line {number}: it is not UTF-8 text; save the file as UTF-8.")
            if line.strip():
                yield f"line {number}", line.removesuffix("\n").removeprefix("\ufeff")
    finally:
        if not file.closed:
            text.detach()


def _json_lines(file: BinaryIO) -> Records:
    for where, line in _lines(file):
        try:
            record = json.loads(line, parse_constant=_no_constant)
        except (ValueError, RecursionError) as error:
            problem = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise AutotuneError(f"{where}: it is not valid JSON ({problem}); put one object on each line.") from error
        if not isinstance(record, dict | str):
            raise AutotuneError(f'{where}: it is not an object; write it like {{"prompt": "Hello"}}.')
        yield where, record


def _json_array(file: BinaryIO) -> Records:
    import ijson

    file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
    number = 0
    try:
        for number, record in enumerate(ijson.items(file, "item", use_float=True), 1):
            yield f"item {number}", record
    except (ijson.JSONError, UnicodeDecodeError) as error:
        raise AutotuneError(
            f"item {number + 1}: it is not valid JSON in UTF-8 ({first_line(error)}); repair it."
        ) from error


def _parquet(file: BinaryIO) -> Records:
    require_extra("pyarrow", "parquet", "Reading Parquet")
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file, buffer_size=MIB, pre_buffer=False).iter_batches(
            256, use_threads=False
        )
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise AutotuneError(
            f"the Parquet data is truncated or damaged ({first_line(error)}); fetch it again."
        ) from error


class Dataset:
    """The input is read through once at the start, so that a broken line stops the job before it costs anything."""

    def __init__(self, path: str, column: str | None = None) -> None:
        self.name, self._column = "standard input" if path == "-" else path, column
        self._suffix, self._stack = Path(path).suffix.lower(), contextlib.ExitStack()
        if self._suffix in _OTHER_FORMATS:
            raise AutotuneError(f"{path}: {self._suffix} files are not read; save it as JSONL, text or Parquet.")
        try:
            file = sys.stdin.buffer if path == "-" else self._stack.enter_context(Path(path).open("rb"))  # noqa: SIM115
            self._file: BinaryIO = file
            if path == "-" or not file.seekable():
                self._file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                shutil.copyfileobj(file, self._file)
        except OSError as error:
            raise AutotuneError(f"Cannot read {self.name} ({error.strerror}); check the path.") from error
        digest, self.count = hashlib.sha256(), 0
        with self._stack:
            for self.count, request in enumerate(self, 1):  # noqa: B020
                digest.update(ascii((request.content, request.id, request.max_output_length)).encode())
            if not self.count:
                raise AutotuneError(f"{self.name} holds no requests; put one prompt on each line.")
            self._stack = self._stack.pop_all()
        self.digest = digest.hexdigest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _records(self) -> Records:
        self._file.seek(0)
        start = self._file.read(2**16).decode("utf-8-sig", "replace").lstrip()
        self._file.seek(0)
        says_json = self._suffix in (".jsonl", ".ndjson", ".json")
        if self._suffix == ".parquet" or start.startswith("PAR1\x15"):
            return _parquet(self._file)
        if re.match(r'\[\s*[{"\]\[]' if says_json else r'\[\s*(\{\s*"|"[^"\n]*"\s*[,\]])', start):
            return _json_array(self._file)
        if says_json or self._column or (_NAMES_A_COLUMN.match(start) if self._suffix == ".txt" else start[:1] == "{"):
            return _json_lines(self._file)
        return _lines(self._file)

    def __iter__(self) -> Iterator[Request]:
        where = None
        try:
            for where, record in self._records():
                yield make_request(record, self._column, where)
                where = None
        except AutotuneError as error:
            raise AutotuneError(f"{self.name}, {f'{where}: ' if where else ''}{error}") from error
