"""run and export."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from autotune.cli import options as shared
from autotune.cli.console import Meter, note, say, searching, status
from autotune.cli.frame import Reply, framed, option, stack
from autotune.cli.options import several, take
from autotune.errors import AutotuneError
from autotune.sizes import format_size

if TYPE_CHECKING:
    from autotune.batch.runner import Runner

job_options = stack(
    option("--column", metavar="NAME", help="The field that holds the prompt or conversation."),
    option("--resume", is_flag=True, help="Finish an interrupted job."),
    option("--overwrite", is_flag=True, help="Replace an existing output."),
    option("--batch-size", type=int, help="Use this batch.  [default: the largest that fits]"),
    option("--temperature", type=float, help="0 is greedy.  [default: the checkpoint's, as for the next three]"),
    option("--top-k", type=int, help="Sample from the K likeliest tokens; 0 is all."),
    option("--top-p", type=float, help="Sample from the likeliest tokens that add up to this."),
    option("--min-p", type=float, help="Drop tokens less likely than this share of the likeliest."),
    several("--ban-token", "banned_tokens", help="Token ids that are never generated."),
    several("--stop-token", "stop_tokens", help="Token ids that end a completion, beside the checkpoint's."),
    option("--seed", type=int, help="[default: 0]"),
    shared.model_options,
    shared.search_options,
    shared.goal_option,
    option("--buckets", type=click.IntRange(1, 16), expose_value=False, help="No effect: one pool serves all lengths."),
)


def make_runner(
    model: str,
    options: dict[str, Any],
    update: Callable[[str], None],
    meter: Meter,
    requests: Iterable[Any] | None = None,
) -> "Runner":
    """`requests` set the input length, where no flag does."""
    from autotune.batch.api import split_options
    from autotune.batch.pools import Batching
    from autotune.batch.runner import Runner
    from autotune.workloads.job import make_job

    batching = Batching(**take(options, "batch_size", "goal", *shared.SEARCH))
    sampling, rest = split_options(take(options, *list(options)))
    update(f"Opening {model}")
    requests = None if "max_input_length" in rest else requests
    job = make_job(model, to_run=True, measures_input=requests is not None, **rest)
    for line in job.notes:
        note(line)
    return Runner(job, batching, sampling, searching(update), meter.on_tokens, requests)


@contextlib.contextmanager
def resumable(output: Path, meter: Meter) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interruption:
        if meter.done:
            interruption.add_note(f"What had finished is in {output}; the same command with --resume does the rest.")
        raise


def describe_run(summary: Mapping[str, Any]) -> str:
    prefill = f"{summary['prefill_tokens']:,} computed for {summary['prompt_tokens']:,} prompt tokens"
    speed = f"{summary['generated_tokens']:,} tokens at {summary['tokens_per_second']:,.1f} tokens/s"
    lengths = f"{summary['max_input_length']} + {summary['max_output_length']} tokens"
    return (
        f"{summary['model']} at {lengths}, batch {summary['batch_size']}: {speed}; {prefill}. "
        f"Compiles: {summary['compiles']}."
    )


@click.command()
@click.argument("model")
@click.argument("prompts")
@option("-o", "--output", type=click.Path(path_type=Path), required=True, help="The JSONL file to write; - is stdout.")
@job_options
@framed
def run(
    model: str, prompts: str, output: Path, column: str | None, resume: bool, overwrite: bool, **options: Any
) -> Reply:
    """Complete every prompt, at the largest batch that fits.

    PROMPTS is JSONL, a JSON array, Parquet, or text with a prompt on each line; - is stdin.
    """
    from autotune.batch.datasets import Dataset
    from autotune.batch.files import run_file
    from autotune.batch.output import check_output

    if output.is_file() and os.path.isfile(prompts) and output.samefile(prompts):  # noqa: PTH113
        raise AutotuneError(f"{output} is the input; choose another file for -o.")
    if str(output) == "-" and click.get_current_context().params["as_json"]:
        raise AutotuneError("-o - and --json both write to stdout; drop one of them.")
    check_output(output, resume, overwrite)
    with Dataset(prompts, column) as dataset, status() as update:
        meter = Meter(update, "requests", dataset.count)
        with resumable(output, meter):
            runner = make_runner(model, options, update, meter, dataset)
            summary = run_file(runner, dataset, output, resume, overwrite, meter.on_done)
    errors = f", {summary['errors']} of them errors" if summary["errors"] else ""
    lines = f"{summary['requests']:,} results{errors}, in {output}", describe_run(summary)
    show = note if str(output) in ("-", "/dev/stdout") else say
    return Reply(summary, lambda: list(map(show, lines)), int(summary["errors"] == summary["requests"]))


@click.command()
@click.argument("model")
@option("-o", "--output", type=click.Path(path_type=Path), required=True, help="A new folder.")
@shared.flags("dtype", "weights")
@framed
def export(model: str, output: Path, dtype: str | None, weights: str | None) -> Reply:
    """Write a model as safetensors with its config and tokenizer, converted or quantized."""
    from autotune.checkpoints.export import export

    with status() as update:
        update(f"Exporting {model}")
        size = sum(file.stat().st_size for file in export(model, output, dtype=dtype, weights=weights).iterdir())
    return Reply(
        {"model": model, "output": str(output), "bytes": size}, lambda: say(f"Wrote {format_size(size)} to {output}")
    )
