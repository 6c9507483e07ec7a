"""From a request to the engine's tasks: one for each sample, or those that score its choices or its text."""

import hashlib
import sqlite3
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from autotune.batch.lengths import longest_prompt
from autotune.batch.prompts import Prompter
from autotune.batch.requests import Request
from autotune.batch.sampling import SamplingChooser, SamplingSettings
from autotune.checkpoints.tokenizer import Tokenizer
from autotune.engine.task import Task
from autotune.errors import AutotuneError, whole_number
from autotune.workloads.job import Job

_NO_KEY = np.zeros(2, np.uint32)


@dataclass(slots=True, eq=False, kw_only=True)
class RequestTask(Task):
    settings: SamplingSettings


@dataclass
class Work:
    """A request, and its tasks. They all have its index."""

    index: int
    request: Request
    prompt: Sequence[int] = ()
    tasks: list[RequestTask] = field(default_factory=list)
    choices: dict[str, list[int]] = field(default_factory=dict)
    """With their tokens."""
    error: str | None = None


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


def _branches(choices: Sequence[list[int]]) -> Iterator[tuple[list[int], list[tuple[int, int]]]]:
    """The fewest continuations to compute, each with its targets. Choices of one token need only the prompt."""
    scored: set[tuple[int, ...]] = set()
    following: dict[tuple[int, ...], set[int]] = {}
    for tokens in choices:
        for length, token in enumerate(tokens):
            following.setdefault(tuple(tokens[:length]), set()).add(token)
    for branch in sorted(following, key=len, reverse=True):
        if branch not in scored:
            starts = [start for length in range(len(branch) + 1) if (start := branch[:length]) not in scored]
            scored.update(starts)
            yield list(branch), [(len(start), token) for start in starts for token in sorted(following[start])]


class TaskMaker:
    """Must see the requests in input order."""

    def __init__(
        self, job: Job, tokenizer: Tokenizer, prompter: Prompter, sampling: SamplingChooser, limit: int, scoring: bool
    ) -> None:
        """`limit` is that of a request that states none."""
        self._job, self._tokenizer, self._prompter, self._sampling = job, tokenizer, prompter, sampling
        self.limit, self.scoring = limit, scoring
        self._repeats, self._remedy = _Repeats(), ""
        if job.measures_input:
            bound = f"it must fit the budget, and the model's context of {job.checkpoint.config.context}; shorten it"
            self._remedy = bound if scoring else f"with its answer {bound}, or lower max_tokens or --max-output-length"

    def _keys(self, prompt: np.ndarray, request: Request, settings: SamplingSettings) -> Iterator[np.ndarray]:
        """From the seed and the request alone. One that is there twice gets two samples, unless it has its own seed."""
        if not settings.temperature:
            yield _NO_KEY  # All of its samples are the same.
            return
        seeded = "seed" in request.settings
        start = ascii((settings.seed, None if seeded else request.id_for_draws)).encode()
        digest = hashlib.sha256(start + prompt.astype("<i4").tobytes())
        digest.update(str(1 if seeded else self._repeats.count(int.from_bytes(digest.digest()[:7]))).encode())
        for _ in range(settings.n):
            yield np.frombuffer(digest.digest()[:8], "<u4")
            digest.update(b" and another")

    def _limit_of(self, request: Request, prompt_length: int) -> int:
        job, name = self._job, request.spelt.get("max_output_length", "max_output_length")
        asked = whole_number(name, request.settings.get("max_output_length", self.limit))
        if asked > job.max_output_length and not (job.measures_output and prompt_length + asked <= job.context):
            if prompt_length + asked > (context := job.checkpoint.config.context):
                raise AutotuneError(
                    f"The prompt and {name} {asked} are over the model's context of {context}; lower it."
                )
            raise AutotuneError(f"{name} {asked} is over the job's {job.max_output_length}; raise --max-output-length.")
        return asked

    def _scoring(self, work: Work, tokens: Sequence[int], targets: object, settings: SamplingSettings) -> RequestTask:
        prompt, pairs = np.array(tokens, np.int32), np.array(targets, np.int32)
        return RequestTask(work.index, work.request.id, prompt, 1, _NO_KEY, targets=pairs, settings=settings)

    def _add_choices(self, work: Work, settings: SamplingSettings) -> None:
        prompt, job, request = work.prompt, self._job, work.request
        if settings.n > 1:
            raise AutotuneError("choices are scored and not sampled, so n does not apply; drop one of them.")
        for choice in settings.choices:
            work.choices[choice] = tokens = self._tokenizer.encode_after(choice, prompt)
            if not tokens or max(tokens) >= job.spec.architecture.vocabulary:
                raise AutotuneError(f"The choice {choice!r:.40} has no tokens that the model knows; change it.")
            if len(prompt) + len(tokens) > (context := job.checkpoint.config.context):
                raise AutotuneError(
                    f"The prompt and the choice {choice!r:.40} are over the model's context of {context}; shorten one."
                )
            if len(prompt) + len(tokens) > job.context:
                raise AutotuneError(f"The choice {choice!r:.40} has {len(tokens)} tokens; raise --max-output-length.")
        spaced, end = {each[0].isspace() for each in settings.choices}, self._tokenizer.decode(prompt[-1:])
        if len(spaced) > 1 or (spaced == {False} and isinstance(request.content, str) and end[-1:] in tuple(":?.")):
            advice = 'each is scored as it is written, so after "Label:" give " yes" and " no"'
            self._prompter.warn_once("choices", request, f"has choices with no space before them; {advice}.")
        for branch, targets in _branches(list(work.choices.values())):
            placed = [(len(prompt) - 1 + offset, token) for offset, token in targets]
            work.tasks.append(self._scoring(work, [*prompt, *branch], placed, settings))

    def is_drawn(self, request: Request) -> bool:
        """Whether its draws, and those of its repeats, depend on their turn. Then it must be seen even when done."""
        own = request.settings.keys()
        asks = not own.isdisjoint(("temperature", "top_k", "top_p", "min_p", "do_sample"))
        return "seed" not in own and (asks or self._sampling.of_the_job.temperature > 0) and not self.scoring

    def work(self, index: int, request: Request) -> Work:
        job, settings = self._job, self._sampling.of_a_row(request.settings, request.spelt)
        longest = longest_prompt(job, request, settings.choices, self.scoring)
        work = Work(index, request, self._prompter.tokens(request, longest, self._remedy))
        if request.batch_line and (model := request.batch_line.body.get("model")) not in (None, job.checkpoint.name):
            self._prompter.warn_once("model", request, f"names the model {model!s:.80}; {job.checkpoint.name} answers.")
        if self.scoring:
            targets = list(enumerate(work.prompt[1:]))
            work.tasks += [self._scoring(work, work.prompt[:-1], targets, settings)] if targets else []
        elif settings.choices:
            self._add_choices(work, settings)
        else:
            prompt, limit = np.array(work.prompt, np.int32), self._limit_of(request, len(work.prompt))
            work.prompt = prompt  # type: ignore[assignment]
            work.tasks += [
                RequestTask(index, request.id, prompt, limit, key, settings.on_the_device, settings=settings)
                for key in self._keys(prompt, request, settings)
            ]
        return work
