"""How many requests there are, and how long."""

from dataclasses import dataclass

from autotune.batch.datasets import Dataset
from autotune.batch.prompts import Prompter
from autotune.batch.requests import Reading
from autotune.batch.sampling import SamplingChooser
from autotune.batch.tasks import TaskMaker
from autotune.errors import AutotuneError, warn
from autotune.workloads.job import Job

DEFAULT_REQUESTS = 1_000_000


@dataclass(frozen=True)
class Demand:
    requests: int
    input_length: float
    """The mean, as is the next."""
    output_length: float
    max_input_length: int
    max_output_length: int


def read_demand(job: Job, path: str, column: str | None) -> Demand:
    """Tokenized as `run` would. An answer is taken to use its whole limit."""
    tokenizer = job.checkpoint.tokenizer()
    prompter = Prompter(tokenizer, job.spec.architecture.vocabulary, {})
    sampling = SamplingChooser(job.checkpoint, tokenizer.end_token, {})
    count = failed = prompts = answers = longest = longest_answer = 0
    first_error = None
    with Dataset(path, Reading(column)) as dataset:
        maker = TaskMaker(job, tokenizer, prompter, sampling, job.max_output_length, scoring=False)
        for index, request in enumerate(dataset):
            try:
                tasks = maker.work(index, request).tasks
            except AutotuneError as error:
                failed, first_error = failed + 1, first_error or f"{request.where}: {error}"
                continue
            for task in tasks:
                count, prompts, answers = count + 1, prompts + len(task.prompt), answers + task.limit
                longest, longest_answer = max(longest, len(task.prompt)), max(longest_answer, task.limit)
    if not count:
        raise AutotuneError(f"No request of {dataset.name} can be served; {first_error}")
    if first_error:
        warn(f"{failed:,} requests cannot be served and are left out; the first is {first_error}")
    return Demand(count, prompts / count, answers / count, longest, max(job.max_output_length, longest_answer))
