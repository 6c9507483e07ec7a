"""Running a job: size its pool, load its executables, and shrink the pool if memory runs out all the same."""

import functools
import gc
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from autotune.batch.pools import Batching, Pool, PoolChooser, length_rung
from autotune.batch.queue import Queue
from autotune.batch.sampling import SamplingOptions, choose_sampling
from autotune.batch.tasks import TaskMaker
from autotune.checkpoints.model import load_weights
from autotune.checkpoints.reader import WeightReader
from autotune.devices.allocator import remedy_outside_the_pool
from autotune.engine.sampler import make_sampling
from autotune.engine.scheduler import Counts, Scheduler
from autotune.engine.task import Task
from autotune.errors import AutotuneError, NothingFitsError, first_line, is_out_of_memory, warn
from autotune.model.decoder import Weights
from autotune.search.session import OnProgress
from autotune.sizing.hopeless import hopeless
from autotune.sizing.sessions import open_session
from autotune.sizing.throughput import check_goal
from autotune.workloads.generation import Generation
from autotune.workloads.job import Job
from autotune.workloads.options import DEFAULT_LENGTH


class Runner:
    def __init__(
        self,
        job: Job,
        batching: Batching,
        sampling: SamplingOptions,
        progress: OnProgress | None = None,
        on_tokens: Callable[[int], object] = lambda _: None,
        requests: Iterable[Any] | None = None,
    ) -> None:
        """Where `requests` are given, they are read through, and the longest sets the job's `max_input_length`."""
        _, self._step = batching.cap_and_step
        check_goal(batching.goal, fixed_batch=batching.batch_size is not None)
        self._on_tokens = on_tokens
        self.tokenizer = tokenizer = job.checkpoint.tokenizer()
        self.sampling = choose_sampling(job.checkpoint, tokenizer.end_token, sampling)
        self.input_measured = requests is not None
        if requests is not None:
            longest = TaskMaker(job, tokenizer, self.sampling).longest_prompt(requests)
            job = replace(job, max_input_length=min(job.max_input_length, length_rung(longest)))
        job, self._session = open_session(job, batching.batch_size or self._step, progress)
        target = self._session.target
        if job.loaded and job.loaded._target != target:
            raise AutotuneError(f"The model is loaded on {job.loaded._target}; pass device= to autotune.load instead.")
        with self._session:
            self.job = job = self._within_budget(job) if self.input_measured else job
            # Fail before any weights are downloaded if they cannot fit, and before any compile if they are not whole.
            if error := hopeless(Generation(job, target), 1, self._session.budget):
                raise error
        self._reader = None if job.loaded else WeightReader(job.checkpoint, job.spec)
        self.tasks = TaskMaker(job, tokenizer, self.sampling)
        self._chooser = PoolChooser(job, self._session, batching, self.input_measured, lambda: self._weights)
        self._pool: Pool | None = None
        self._by_context: dict[int, dict[str, int]] = {}
        self._counts = Counts()
        self._seconds, self._recoveries = 0.0, 0

    def _within_budget(self, job: Job) -> Job:
        """A few prompts that are too long for the memory must get their error lines, and not stop the others."""
        while job.max_input_length > DEFAULT_LENGTH and not self._session.holds(
            Generation(job, self._session.target), 1
        ):
            job = replace(job, max_input_length=length_rung(job.max_input_length) // 2)
        return job

    @functools.cached_property
    def _weights(self) -> Weights:
        if self._reader:
            return load_weights(self._reader, self.job.spec, self._session.target)
        assert self.job.loaded
        return self.job.loaded._weights

    def _smaller(self, pool: Pool, problem: str) -> Pool:
        """The pool to go on with, after memory ran out."""
        target, batch = self._session.target, pool.batch
        step = self._step if batch >= self._step else 1
        if target.platform == "gpu" and (remedy := remedy_outside_the_pool(problem)):
            raise NothingFitsError(f"{target.name} ran out of memory outside JAX's pool ({problem}); {remedy}.")
        if batch < 2 * step:
            remedy = "free some" if step == 1 else "free some, or lower --multiple-of"
            raise NothingFitsError(f"{target.name} ran out of memory even at batch {batch} ({problem}); {remedy}.")
        return replace(pool, batch=batch // step * 2 // 3 * step)

    def _record(self, pool: Pool) -> dict[str, int]:
        """The pool's row of the summary. It counts sequences at the job's own lengths, where those are shorter."""
        context = min(self.job.context, pool.workload.job.context)
        row = self._by_context.setdefault(context, {"context": context, "requests": 0})
        held = pool.workload.shapes(pool.batch).sequences_of(context)
        row["batch_size"] = min(pool.most_running, held // self._step * self._step or held)
        row["required_bytes"] = self._session.need(pool.workload, pool.batch).required or 0
        return row

    def _steps(self, scheduler: Scheduler, tasks: Iterator[Task], row: dict[str, int]) -> Iterator[Task]:
        start, before, counted = time.perf_counter(), self._seconds, self._counts.generated_tokens
        self._on_tokens(0)
        for finished in scheduler.run(tasks):
            self._seconds = before + time.perf_counter() - start
            self._on_tokens(self._counts.generated_tokens - counted)
            counted = self._counts.generated_tokens
            row["requests"] += len(finished)
            yield from finished

    def _run_pool(self, pool: Pool, queue: Queue) -> Iterator[Task]:
        """Until the input ends, a task comes that is too long for the pool, or memory runs out."""
        chosen, engine, scheduler = self.sampling, None, None
        sampling = make_sampling(
            self.job.spec.architecture.vocabulary,
            *(chosen.temperature, chosen.top_k, chosen.top_p, chosen.min_p, chosen.banned),
        )
        weights = self._weights  # A smaller pool mends neither weights that do not load nor the input.
        try:
            engine = pool.workload.engine(self._session, pool.batch, weights, sampling)
            scheduler = Scheduler(engine.shapes, engine.start, self.tasks.stops, self._counts, pool.most_running)
            yield from self._steps(scheduler, queue.take(engine.shapes.context), self._record(pool))
            return
        except Exception as error:
            if not is_out_of_memory(error) or queue.broken:
                raise
            problem, unfinished = first_line(error), scheduler.unfinished if scheduler else []
        finally:
            if engine:
                engine.close()
        gc.collect()  # The failure's traceback held arrays.
        self._pool = self._smaller(pool, problem)
        warn(
            f"{self._session.target.name} ran out of memory at batch {pool.batch} ({problem[:100]}), so the job goes "
            f"on at batch {self._pool.batch} and redoes {len(unfinished)} requests; --headroom leaves more room."
        )
        queue.put_back(unfinished)
        self._recoveries += 1

    def run(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """Yield tasks as they finish, which is not in input order."""
        queue = Queue(tasks)
        self._pool = self._pool if self._recoveries else None
        with self._session:
            while queue.waiting:
                if self._pool is None or queue.waiting[0].length > self._pool.workload.job.context:
                    self._pool = self._chooser.choose(queue)
                yield from self._run_pool(self._pool, queue)

    def summary(self) -> dict[str, Any]:
        pools = [
            row | {"batch_size": min(row["batch_size"], row["requests"])}
            for _, row in sorted(self._by_context.items(), reverse=True)
        ]
        return {
            "model": self.job.checkpoint.name,
            "max_input_length": self.job.max_input_length,
            "max_output_length": self.job.max_output_length,
            "batch_size": max((row["batch_size"] for row in pools), default=0),
            "buckets": pools,
            "required_bytes": max((row["required_bytes"] for row in pools), default=0),
            "budget_bytes": self._session.budget.bytes,
            "compiles": self._session.compiles,
            "recoveries": self._recoveries,
            **asdict(self._counts),
            "tokens_per_second": self._counts.generated_tokens / self._seconds if self._seconds else 0.0,
        }
