"""`autotune cache warm`: compile ahead of time what later jobs will load."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune.errors import whole_number
from autotune.sizing.api import estimate
from autotune.sizing.devices import with_devices
from autotune.sizing.job import make_job
from autotune.store.cache import publishing
from autotune.tuning.largest import OnProgress
from autotune.tuning.probe import Prober


def warm(
    models: Sequence[str],
    input_lengths: Sequence[int | None],
    output_lengths: Sequence[int | None],
    batch_sizes: Sequence[int | None],
    search: Mapping[str, Any],
    options: Mapping[str, Any],
    progress: OnProgress | None = None,
) -> Iterator[dict[str, Any]]:
    """Every combination. With no batch size, that is the search and its winner. A described device has only figures."""
    reset = publishing.set(True)
    try:
        for model, prompt, output, batch in itertools.product(
            models, input_lengths or [None], output_lengths or [None], batch_sizes or [None]
        ):
            lengths: dict[str, Any] = {"max_input_length": prompt, "max_output_length": output}
            job, compiles = make_job(model, **lengths, **options), 0
            if batch is None:
                found = estimate(model, progress=progress, **search, **lengths, **options)
                job, batch, compiles = found._job, found.batch_size, found.compiles
            else:
                job, compiles = with_devices(job, whole_number("--batch-size", batch))
            target = job.target()
            program = job.program(job.shapes(target, batch))
            with Prober(target) as prober:
                if target.is_local:
                    prober.executable(program)
                [outcome] = prober.probe([program])
            yield {
                "model": job.checkpoint.name,
                "max_input_length": job.max_input_length,
                "max_output_length": job.max_output_length,
                "batch_size": batch,
                "required_bytes": outcome.required,
                "executable": target.is_local,
                "compiles": compiles + prober.compiles,
            }
    finally:
        publishing.reset(reset)
