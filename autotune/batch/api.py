"""`generate`: any iterable of requests in, completions out."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

from autotune.batch.pools import Batching
from autotune.batch.requests import Completion, make_request
from autotune.batch.runner import Runner
from autotune.batch.sampling import SamplingOptions
from autotune.engine.task import Task
from autotune.errors import AutotuneError, warn, whole_number
from autotune.search.session import OnProgress
from autotune.sizing.results import Estimate
from autotune.workloads.job import ModelLike, make_job
from autotune.workloads.options import Options

_MOST_WARNINGS = 20


class GenerateOptions(Options, SamplingOptions, total=False):
    pass


def complete(
    runner: Runner, requests: Iterable[Any], done: Callable[[int], bool] = lambda _: False
) -> Iterator[Completion]:
    """A completion for each request that is not `done`, as it finishes. A bad request's is an error."""
    failed: deque[Completion] = deque()
    failures = itertools.count(1)

    def report(where: str, problem: object) -> None:
        if (number := next(failures)) <= _MOST_WARNINGS:
            more = " Further errors are only in the results." * (number == _MOST_WARNINGS)
            warn(f"{where.capitalize()} gets an error as its result. {problem}{more}")

    def tasks() -> Iterator[Task]:
        for index, record in enumerate(requests):
            request = None
            try:
                request = make_request(record)
                if done(index) and not runner.sampling.temperature:
                    continue
                task = runner.tasks.task(index, request)  # Also when done, as a repeat's draws depend on its turn.
            except AutotuneError as error:
                if not done(index):
                    failed.append(Completion(index, request and request.id, "", [], "error", str(error)))
                    report(request.where if request and request.where else f"request {index}", error)
                continue
            if not done(index):
                yield task

    for finished in runner.run(tasks()):
        if finished.failed:
            report(f"request {finished.index}", runner.tasks.failure)
        yield runner.tasks.completion(finished)
        while failed:
            yield failed.popleft()
    yield from failed


def in_order(completions: Iterable[Completion]) -> Iterator[Completion]:
    early, wanted = {}, 0
    for completion in completions:
        early[completion.index] = completion
        while wanted in early:
            yield early.pop(wanted)
            wanted += 1


def split_options(options: Mapping[str, Any]) -> tuple[Any, Any]:
    """The options of sampling, and the rest."""
    sampling = {key: value for key, value in options.items() if key in SamplingOptions.__annotations__}
    return sampling, {key: value for key, value in options.items() if key not in sampling}


def generate(
    model: ModelLike | Estimate,
    requests: Iterable[Any],
    *,
    batch_size: int | None = None,
    max_batch_size: int | None = None,
    multiple_of: int = 1,
    goal: Literal["memory", "throughput"] = "memory",
    buckets: int = 4,
    progress: OnProgress | None = None,
    **options: Unpack[GenerateOptions],
) -> Iterator[Completion]:
    """Complete each request: text, a list of messages, a list of token ids, or a dict like a line of PROMPTS.

    Results come in input order, as they are ready. An `Estimate` brings its model, its options and its batch size.
    With no `max_input_length`, a list sets it by its longest prompt; a stream, which is read only once, gets 1024.
    `buckets` has no effect, since one pool of pages serves every length.
    """
    if isinstance(requests, str | Mapping):
        raise AutotuneError("generate takes many requests; put this one in a list.")
    whole_number("--buckets", buckets, 1, 16)
    sampling, rest = split_options(options)
    measured = isinstance(requests, Sequence) and rest.get("max_input_length") is None
    if isinstance(model, Estimate):
        if rest:
            raise AutotuneError(f"The estimate has already fixed {', '.join(rest)}; pass that to autotune.estimate.")
        job, measured = model._job, False
        job.hardware.require_local("Models run")
        current = job.checkpoint if job.loaded else job.checkpoint.current()
        if current.config.architecture != job.spec.architecture:
            raise AutotuneError(f"{current.name} on the Hub differs from what was estimated; use its Hub id for both.")
        job = replace(job, checkpoint=current)
        max_batch_size = min(model.batch_size, max_batch_size or model.batch_size)
        if multiple_of == 1 and max_batch_size >= model._multiple_of:
            multiple_of = model._multiple_of
    else:
        job = make_job(model, to_run=True, measures_input=measured, **rest)
    batching = Batching(batch_size, max_batch_size, multiple_of, goal)
    runner = Runner(job, batching, sampling, progress, requests=requests if measured else None)
    return in_order(complete(runner, requests))
