"""How many requests there are, and how long."""

from dataclasses import dataclass

from autotune.batch.datasets import Dataset
from autotune.batch.sampling import choose_sampling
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
    maker = TaskMaker(job, tokenizer, choose_sampling(job.checkpoint, tokenizer.end_token, {"temperature": 0}))
    count = prompts = answers = longest = 0
    first_error = None
    with Dataset(path, column) as dataset:
        for index, request in enumerate(dataset):
            try:
                task = maker.task(index, request)
            except AutotuneError as error:
                first_error = first_error or f"{request.where}: {error}"
                continue
            count, prompts, answers = count + 1, prompts + len(task.prompt), answers + task.limit
            longest = max(longest, len(task.prompt))
    if not count:
        raise AutotuneError(f"No request of {dataset.name} can be served; {first_error}")
    if first_error:
        warn(f"{dataset.count - count:,} requests cannot be served and are left out; the first is {first_error}")
    return Demand(count, prompts / count, answers / count, longest, job.max_output_length)
