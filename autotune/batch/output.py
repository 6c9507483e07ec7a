"""The output file, kept in input order, and what it takes to resume it.

Beside OUT lies OUT.job. Its first line holds the format version and what the job was made from. Results that finished
ahead of their turn follow, so that a kill loses none.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

import filelock

from autotune.documents import require_version, write_atomically
from autotune.errors import AutotuneError

FORMAT_VERSION = 1
_COMPACT_EVERY = 4096
# What a job is made from, where the release that began it had no such option.
_UNRECORDED: dict[str, Any] = {
    "command": "run",
    **dict.fromkeys(("--system", "--last-assistant")),
    **{name: {} for name in ("--chat-template-kwargs", "penalties")},
    **{f"sampling ({name})": False for name in ("logprobs", "keep_special_tokens")},
    "sampling (n)": 1,
    "sampling (choices)": [],
}


def encode_line(record: Mapping[str, Any]) -> bytes:
    for name in ("id", "custom_id", "kept"):  # The user's own values can hold NaN, which is not JSON.
        if isinstance(record.get(name), float | list | dict):
            record = {**record, name: json.loads(json.dumps(record[name], default=str), parse_constant=lambda _: None)}
    text = json.dumps(record, ensure_ascii=False, allow_nan=False, default=str)
    for separator in "\x85\u2028\u2029":  # Line breaks to some readers, though not to JSON.
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"


def _is_error(record: Mapping[str, Any]) -> bool:
    return bool(record.get("error"))


def _whole_lines(file: BinaryIO) -> Iterator[tuple[dict[str, Any], bytes]]:
    """A kill can leave the last line cut short. Anything else that is not ours is an error."""
    for number, line in enumerate(file, 1):
        if line.endswith(b"\n") and line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict) or not isinstance(record.get("index", record.get("version")), int):
                raise AutotuneError(f"Line {number} of {file.name} is damaged; delete that line, or use --overwrite.")
            yield record, line


def describe_difference(recorded: Mapping[str, Any], job: Mapping[str, Any]) -> str:
    """Empty where the two are the same job. Of what a later release records, only the options count."""
    now = json.loads(json.dumps(job))
    recorded = {key: value for key, value in _UNRECORDED.items() if key in now} | dict(recorded)
    return ", ".join(key for key, value in recorded.items() if now.get(key) != value)


def lock_output(stack: contextlib.ExitStack, path: Path, lock: Path) -> None:
    try:
        stack.enter_context(filelock.FileLock(lock, timeout=0))
    except filelock.Timeout:
        raise AutotuneError(f"Another job is writing {path}; wait for it, or choose another output.") from None
    stack.callback(lock.unlink, missing_ok=True)


def check_output(path: Path, resume: bool, overwrite: bool) -> None:
    """Called before any slow work, and again when the file is opened."""
    if resume and overwrite:
        raise AutotuneError("--resume keeps the output and --overwrite replaces it; give one of them.")
    if path.is_dir() or not path.parent.is_dir():
        raise AutotuneError(f"Cannot write {path}; name a file in a folder that exists.")
    saved = path.with_name(path.name + ".job")
    if path.is_file() and not (resume or overwrite):
        early = saved.is_file() and len(saved.read_bytes().splitlines()) > 1
        if path.stat().st_size or early:
            raise AutotuneError(f"{path} already exists; pass --resume to finish it or --overwrite to replace it.")


def is_stream(path: Path) -> bool:
    """Such an output cannot be resumed."""
    return str(path) in ("-", "/dev/stdout") or (path.exists() and not path.is_file())


class Output:
    def __init__(
        self, path: Path, job: Mapping[str, Any], resume: bool = False, overwrite: bool = False, stdout: int = 1
    ) -> None:
        self.path, self._saved = path, path.with_name(path.name + ".job")
        self._header = encode_line({"version": FORMAT_VERSION, "job": job})
        self._early: dict[int, bytes] = {}
        self._written = self._since_compaction = self.errors = 0
        self._journal: BinaryIO | None = None
        with contextlib.ExitStack() as stack:
            if is_stream(path):
                stream = stdout if str(path) in ("-", "/dev/stdout") else path
                self._file = stack.enter_context(open(stream, "ab", closefd=stream != stdout))
            else:
                lock_output(stack, path, path.with_name(path.name + ".lock"))
                check_output(path, resume, overwrite)
                keep = self._read(job) if resume and path.exists() else 0
                if not resume:
                    path.write_bytes(b"")  # First, so that the old lines never pass for the new job's.
                self._compact()
                stack.callback(lambda: self._journal and self._journal.close())
                self._file = stack.enter_context(path.open("ab"))
                self._file.truncate(keep)
                self._flush()
            self._stack = stack.pop_all()

    def _read(self, job: Mapping[str, Any]) -> int:
        """Take up what an earlier run left, and return the length of the part of OUT that is in order."""
        if not self._saved.exists():
            if self.path.stat().st_size:
                raise AutotuneError(f"{self._saved} is missing, so {self.path} cannot be resumed; use --overwrite.")
            return 0
        with self._saved.open("rb") as file:
            (header, _), *early = list(_whole_lines(file)) or [({}, b"")]
        require_version(header, FORMAT_VERSION, self._saved)
        if different := describe_difference(header.get("job", {}), job):
            raise AutotuneError(f"{self.path} was made with other {different}; repeat those, or use --overwrite.")
        length = 0
        with self.path.open("rb") as file:
            for record, line in _whole_lines(file):
                if record.get("index") == self._written and file.tell() == length + len(line):
                    self._written, length = self._written + 1, length + len(line)
                    self.errors += _is_error(record)
                else:
                    early.append((record, line))
        later = {record["index"]: (record, line) for record, line in early if record.get("index", -1) >= self._written}
        self._early = {index: line for index, (_, line) in later.items()}
        self.errors += sum(_is_error(record) for record, _ in later.values())
        return length

    def _compact(self) -> None:
        if self._journal:
            self._journal.close()
        write_atomically(self._saved, b"".join([self._header, *self._early.values()]))
        self._journal, self._since_compaction = self._saved.open("ab"), 0

    def _flush(self) -> None:
        while (line := self._early.get(self._written)) is not None:
            self._file.write(line)
            del self._early[self._written]
            self._written += 1
        self._file.flush()

    @property
    def count(self) -> int:
        return self._written + len(self._early)

    @property
    def done(self) -> tuple[int, list[int]]:
        """How many results there are from the first on, and which later ones."""
        return self._written, list(self._early)

    def write(self, record: Mapping[str, Any]) -> None:
        self._early[record["index"]] = line = encode_line(record)
        self.errors += _is_error(record)
        if self._journal and record["index"] != self._written:
            self._journal.write(line)
            self._journal.flush()
            self._since_compaction += 1
        self._flush()
        if self._journal and self._since_compaction > _COMPACT_EVERY + 2 * len(self._early):
            self._compact()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """After an interruption, finished results past a gap go into OUT too. Resuming puts them in their places."""
        with self._stack:
            if self._journal:
                self._compact()
            self._file.writelines(line for _, line in sorted(self._early.items()))
            self._file.flush()
