"""An input file, in whichever format it is, as requests."""

import contextlib
import gzip
import hashlib
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self, cast

from autotune.batch import fields, tables, text
from autotune.batch.json_values import json_records
from autotune.batch.messages import is_part_of_a_request
from autotune.batch.requests import ALPACA, COLUMNS, Reading, Request, make_request
from autotune.errors import AutotuneError, first_line, require_extra
from autotune.sizes import MIB

_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".zst", ".zip", ".bz2", ".xz", ".arrow", ".docx", ".pdf")
_NAMES_A_COLUMN = re.compile(rf'\{{.*"({"|".join((*COLUMNS, ALPACA))})"\s*:', re.IGNORECASE)
_ARRAY = re.compile(r'\[\s*(\[?\s*\{\s*"|"[^"\n]*"\s*[,\]])')


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parquet(file: BinaryIO) -> text.Records:
    require_extra("pyarrow", "parquet", "Reading Parquet")
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file, buffer_size=MIB, pre_buffer=False).iter_batches(
            256, use_threads=False
        )
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            # Each object has the keys of all in its column, and a template would print those too.
            yield f"row {number}", row | {name: _without_nulls(row[name]) for name in row.keys() & set(fields.CHAT)}
    except (pyarrow.ArrowException, OSError) as error:
        raise AutotuneError(
            f"the Parquet data is truncated or damaged ({first_line(error)}); fetch it again."
        ) from error


class Dataset:
    """The input is read through once at the start, so that a broken line stops the job before it costs anything."""

    def __init__(self, path: str, reading: Reading | None = None) -> None:
        self.name, self.reading = "standard input" if path == "-" else path, reading or Reading()
        self._suffix, self._stack = Path(path.lower().removesuffix(".gz")).suffix, contextlib.ExitStack()
        if self._suffix in _OTHER_FORMATS:
            raise AutotuneError(f"{path}: {self._suffix} files are not read; save it as CSV, JSONL or Parquet.")
        with self._stack:
            self._file = self._open(path)
            self._read_through()
            self._stack = self._stack.pop_all()

    def _open(self, path: str) -> BinaryIO:
        try:
            file = sys.stdin.buffer if path == "-" else self._stack.enter_context(Path(path).open("rb"))  # noqa: SIM115
            if path == "-" or not file.seekable():
                stream, file = file, self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                shutil.copyfileobj(stream, file)
            file.seek(0)
            is_gzip = file.read(2) == b"\x1f\x8b"
            file.seek(0)
        except OSError as error:
            raise AutotuneError(f"Cannot read {self.name} ({error.strerror}); check the path.") from error
        return cast(BinaryIO, self._stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb"))) if is_gzip else file

    def _read_through(self) -> None:
        """The first release's jobs recorded only the first digest."""
        prompts, rest, self.count = hashlib.sha256(), hashlib.sha256(), 0
        unseen = {name.strip().lower(): name for name in self.reading.keep}
        shown = ""
        for record, request in self._requests():
            self.count += 1
            own = fields.lower_keys(record) if isinstance(record, dict) else {}
            prompts.update(ascii((request.content, request.id, own.get("max_output_length"))).encode())
            rest.update(ascii((request.column, request.settings, request.problem, request.kept)).encode())
            rest.update(b"OpenAI" * bool(request.batch_line))
            for name in unseen.keys() & {*own, *(request.batch_line.body if request.batch_line else ())}:
                del unseen[name]
            shown = shown or ", ".join(list(record)[:40] if own else ())
        if not self.count:
            raise AutotuneError(f"{self.name} holds no requests; put one prompt on each line.")
        for name in unseen.values():
            raise AutotuneError(f"No row of {self.name} has {name!r} for --keep; its fields are {shown or 'unnamed'}.")
        self.digest, self.digest_of_fields = prompts.hexdigest(), rest.hexdigest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _is_json(self, start: str) -> bool:
        if self._suffix in (".jsonl", ".ndjson", ".json") or _ARRAY.match(start):
            return True
        return (
            bool(_NAMES_A_COLUMN.match(start))
            if self._suffix == ".txt" and not self.reading.named
            else start[:1] == "{"
        )

    def _records(self) -> text.Records:
        reading, says_table = self.reading, self._suffix in (".csv", ".tsv", ".tab")
        self._file.seek(0)
        start = self._file.read(2**16).decode("utf-8-sig", "replace").lstrip()
        self._file.seek(0)
        if self._suffix == ".parquet" or start.startswith("PAR1\x15"):
            return _parquet(self._file)
        if self._is_json(start) and not (says_table and not _NAMES_A_COLUMN.match(start)):
            return json_records(self._file, lambda item: not reading.named and is_part_of_a_request(item))
        header = (
            tables.find_header(self._file, reading.sources, len(reading.named) or 1)
            if says_table or reading.named
            else None
        )
        if header and (says_table or reading.column or (header.wanted and header.line == 1)):
            used = {*reading.sources, *fields.APPLIED, "id", *(name.lower() for name in reading.keep)}
            return tables.table_records(self._file, header, used)
        return iter(()) if says_table else text.plain_lines(self._file)

    def _requests(self) -> Iterator[tuple[Any, Request]]:
        where = None
        try:
            for where, record in self._records():
                yield record, make_request(record, self.reading, where)
                where = None
        except AutotuneError as error:
            raise AutotuneError(f"{self.name}, {f'{where}: ' if where else ''}{error}") from error
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise AutotuneError(
                f"{self.name} is truncated or damaged ({first_line(error)}); fetch it again."
            ) from error

    def __iter__(self) -> Iterator[Request]:
        return (request for _, request in self._requests())
