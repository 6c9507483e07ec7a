"""A request on its way through the runner: tokenized, checked, and then filled with output."""

import contextlib
import hashlib
import sqlite3
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from autotune.batch.requests import Completion, Request, make_request, read_content
from autotune.batch.sampling import SamplingSettings
from autotune.checkpoints.tokenizer import Tokenizer
from autotune.engine.task import Task
from autotune.errors import AutotuneError, warn, whole_number
from autotune.workloads.job import Job

# No tokenizer packs more characters than this into a token, on average, so longer text need not be tokenized.
_MOST_CHARACTERS_PER_TOKEN = 1024


class PromptTooLongError(AutotuneError):
    pass


class _Repeats:
    """How often each request has come. The counts spill to a temporary file, so host memory stays flat."""

    def __init__(self) -> None:
        self._counts = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._counts.close)
        self._counts.execute("CREATE TABLE seen (request INTEGER PRIMARY KEY, times INTEGER)")

    def count(self, request: int) -> int:
        self._counts.execute("INSERT OR IGNORE INTO seen VALUES (?, 0)", [request])
        self._counts.execute("UPDATE seen SET times = times + 1 WHERE request = ?", [request])
        return self._counts.execute("SELECT times FROM seen WHERE request = ?", [request]).fetchone()[0]


class TaskMaker:
    """Must see the requests in input order."""

    def __init__(self, job: Job, tokenizer: Tokenizer, sampling: SamplingSettings) -> None:
        self._job, self._tokenizer, self._sampling = job, tokenizer, sampling
        self._repeats = _Repeats()
        self._stop_tokens = frozenset(sampling.stop)
        self._longest_stop = max((len(each.encode()) for each in sampling.stop_strings), default=0)
        self._warned_of: set[str] = set()

    def _tokens(self, request: Request) -> list[int]:
        content: Any = read_content(request)
        longest, vocabulary = self._job.max_input_length, self._job.spec.architecture.vocabulary
        if isinstance(content, str):
            if len(content) > longest * _MOST_CHARACTERS_PER_TOKEN:
                raise PromptTooLongError(
                    f"The prompt's {len(content)} characters are far over --max-input-length {longest}."
                )
            content = self._tokenizer.encode(content)
        elif isinstance(content[0], dict):
            content = self._tokenizer.encode_chat(content)
        if not content:
            raise AutotuneError("The prompt is empty; give it some text.")
        if len(content) > longest:
            raise PromptTooLongError(
                f"The prompt is too long: {len(content)} tokens; raise --max-input-length from {longest}."
            )
        if max(content) >= vocabulary:
            raise AutotuneError(f"Token id {max(content)} is outside the model's vocabulary of {vocabulary}.")
        return content

    def longest_prompt(self, requests: Iterable[Any]) -> int:
        """In tokens, among those that can be served. The others get their errors when their turn comes."""
        longest = 0
        for record in requests:
            with contextlib.suppress(AutotuneError):
                longest = max(longest, len(self._tokens(make_request(record))))
        return longest

    def _key(self, prompt: np.ndarray, request: Request) -> np.ndarray:
        """From the seed and the request alone. A request that is there twice gets two different samples."""
        if not self._sampling.temperature:
            return np.zeros(2, np.uint32)
        digest = hashlib.sha256(ascii((self._sampling.seed, request.id)).encode() + prompt.astype("<i4").tobytes())
        digest.update(str(self._repeats.count(int.from_bytes(digest.digest()[:7]))).encode())
        return np.frombuffer(digest.digest()[:8], "<u4")

    def _warn_of_fields(self, index: int, request: Request) -> None:
        if new := [name for name in dict.fromkeys(request.unapplied) if name not in self._warned_of]:
            self._warned_of.update(new)
            warn(
                f"{(request.where or f'request {index}').capitalize()} sets {', '.join(new)}, which autotune does not "
                "apply, there or in later requests; a request can set only max_output_length, and flags set the rest."
            )

    def task(self, index: int, request: Request) -> Task:
        self._warn_of_fields(index, request)
        limit, asked = self._job.max_output_length, request.max_output_length
        if asked is not None:
            asked = int(asked) if isinstance(asked, float) and asked.is_integer() else asked  # As pandas writes it.
            if whole_number("max_output_length", asked) > limit:
                raise AutotuneError(f"max_output_length {asked} is over the job's {limit}; raise --max-output-length.")
        prompt = np.array(self._tokens(request), np.int32)
        return Task(index, request.id, prompt, asked or limit, self._key(prompt, request))

    def _stop_string_in(self, tokens: list[int]) -> str | None:
        """The first in their text."""
        if not self._sampling.stop_strings:
            return None
        # After a lead, so that a first space is kept.
        text = self._tokenizer.decode(tokens, tokens[:1], keep_special=True)
        return min((each for each in self._sampling.stop_strings if each in text), key=text.index, default=None)

    def stops(self, task: Task) -> bool:
        """Whether its last token is a stop token, or completes a stop string."""
        if task.tokens[-1] in self._stop_tokens:
            return True
        return self._longest_stop > 0 and self._stop_string_in(task.tokens[-1 - self._longest_stop :]) is not None

    @property
    def failure(self) -> str:
        """Why a task has `failed`."""
        dtype = self._job.spec.storage.dtype
        if dtype == "float16":
            return "The model's numbers overflow float16 on this request; run it with --dtype bfloat16 or float32."
        return f"The model's logits are not finite in {dtype} on this request; check its weights for NaN or infinity."

    def completion(self, task: Task) -> Completion:
        if task.failed:
            return Completion(task.index, task.id, "", [], "error", self.failure)
        stopped, lead = task.tokens[-1] in self._sampling.stop, task.prompt[-8:].tolist()
        text = self._tokenizer.decode(task.tokens[:-1] if stopped else task.tokens, lead)
        if string := self._stop_string_in(task.tokens):
            stopped, text = True, text.partition(string)[0]
        top = [np.array(each).tolist() for each in (task.top_ids, task.top_logits)] if task.top_ids else []
        return Completion(task.index, task.id, text, task.tokens, "stop" if stopped else "length", None, *top)
