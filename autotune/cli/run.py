"""run, score and export."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from autotune.cli import options as shared
from autotune.cli.console import Meter, note, say, searching, status
from autotune.cli.frame import Reply, end_now, framed, option, stack
from autotune.cli.options import several, take
from autotune.errors import AutotuneError
from autotune.sizes import format_size

if TYPE_CHECKING:
    from autotune.batch.datasets import Dataset
    from autotune.batch.runner import Runner
    from autotune.devices.hosts import Hosts


def _json_object(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        if text is None or isinstance(value := json.loads(text), dict):
            return text and value
    raise click.BadParameter("""write a JSON object, in the shell's quotes: '{"enable_thinking": false}'.""")


def _commas(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(part for text in texts for part in text.split(","))


_input_options = stack(
    option("--column", metavar="NAME", help="The field that holds the prompt or conversation."),
    option("--template", metavar="TEXT", help='Build a user turn from a row\'s fields: "Review: {text}".'),
    option("--system", metavar="TEXT", help="A system turn, for each request that has none."),
    option("--chat-template-kwargs", metavar="JSON", callback=_json_object, help="Variables for the chat template."),
    option("--ignore", metavar="FIELD", multiple=True, help="Take this field for data, and not for a setting."),
    option("--resume", is_flag=True, help="Finish an interrupted job."),
    option("--overwrite", is_flag=True, help="Replace an existing output."),
    option("--batch-size", type=int, help="Use this batch.  [default: the largest that fits]"),
    option("--dp", type=shared.shards, metavar="N|auto", help="Run N replicas, or as many as the devices make."),
)
_file_options = stack(
    option(
        "-o", "--output", type=click.Path(path_type=Path), required=True, help="The JSONL file to write; - is stdout."
    ),
    option("--keep", metavar="FIELD", multiple=True, help="Copy this field of each row to its result."),
    option("--distributed", is_flag=True, help="This is one of a job's processes, under Slurm, MPI or the next three."),
    option("--coordinator", metavar="HOST:PORT", help="Where process 0 listens."),
    option("--process-id", type=int, metavar="I", help="This process's number, from 0."),
    option("--process-count", type=int, metavar="N", help="How many processes there are."),
)
job_options = stack(
    _input_options,
    option("--temperature", type=float, help="0 is greedy.  [default: the checkpoint's, as for the next six]"),
    option("--top-k", type=int, help="Sample from the K likeliest tokens; 0 is all."),
    option("--top-p", type=float, help="Sample from the likeliest tokens that add up to this."),
    option("--min-p", type=float, help="Drop tokens less likely than this share of the likeliest."),
    option("--repetition-penalty", type=float, help="Divide the logits of tokens in the prompt or answer; 1 is none."),
    option("--presence-penalty", type=float, help="Take this from the logits of tokens in the answer."),
    option("--frequency-penalty", type=float, help="The same, for each time that a token is there."),
    several("--ban-token", "banned_tokens", help="Token ids that are never generated."),
    several("--stop-token", "stop_tokens", help="Token ids that end a completion, beside the checkpoint's."),
    option("--stop", metavar="TEXT", multiple=True, help="End a completion at this text."),
    option("--seed", type=int, help="[default: 0]"),
    shared.flags_other_than("hosts"),
    shared.cache_options,
    shared.search_options,
    shared.goal_option,
    option("--buckets", type=click.IntRange(1, 16), expose_value=False, help="No effect: one pool serves all lengths."),
)


def open_dataset(path: str, options: dict[str, Any], scoring: bool = False) -> "Dataset":
    from autotune.batch.datasets import Dataset
    from autotune.batch.requests import Reading

    return Dataset(path, Reading(**take(options, "column", "template", "keep", "ignore"), scoring=scoring))


def make_runner(
    model: str,
    options: dict[str, Any],
    update: Callable[[str], None],
    meter: Meter,
    dataset: "Dataset | None" = None,
    hosts: "Hosts | None" = None,
) -> "Runner":
    """The `dataset` sets the lengths that no flag does."""
    from autotune.batch.api import split_options
    from autotune.batch.pools import Batching
    from autotune.batch.runner import Runner
    from autotune.workloads.job import make_job

    batching, dp = Batching(**take(options, "batch_size", "goal", *shared.SEARCH)), options.pop("dp")
    own, rest = split_options(take(options, *list(options)))
    update(f"Opening {model}")
    job = make_job(model, to_run=True, measures=dataset is not None, **rest)
    for line in job.notes:
        note(line)
    given: dict[str, Any] = {"records": dataset, "reading": dataset.reading} if dataset else {}
    return Runner(job, batching, own, searching(update), meter.on_tokens, dp=dp, hosts=hosts, **given)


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
    tokens = summary["generated_tokens"] + summary["scored_tokens"]
    speed = f"{tokens:,} tokens at {summary['tokens_per_second']:,.1f} tokens/s"
    replicas = f" in each of {summary['replicas']} replicas" * (summary["replicas"] > 1)
    lengths = f"{summary['max_input_length']} + {summary['max_output_length']} tokens"
    return (
        f"{summary['model']} at {lengths}, batch {summary['batch_size']}{replicas}: {speed}; {prefill}. "
        f"Compiles: {summary['compiles']}."
    )


def _hosts(options: dict[str, Any]) -> "contextlib.AbstractContextManager[Hosts | None]":
    from autotune.devices.hosts import joined
    from autotune.devices.launchers import Launch

    given = take(options, "coordinator", "process_id", "process_count")
    if not (options.pop("distributed") or given):
        return contextlib.nullcontext()
    return joined(Launch(**given), functools.partial(end_now, click.get_current_context()))


def _common() -> dict[str, Any]:
    """The flags that decide which steps a host takes, and so must be the same on all."""
    given = click.get_current_context().params
    names = ("tp", "dp", "max_input_length", "max_output_length", "batch_size", *shared.SEARCH)
    return {f"--{name.replace('_', '-')}": given.get(name) for name in names}


def _run_job(model: str, prompts: str, options: dict[str, Any], scoring: bool) -> Reply:
    from autotune.batch.distributed import require_one_job
    from autotune.batch.files import run_file
    from autotune.batch.output import Output, check_output, is_stream

    output, resume, overwrite = (options.pop(name) for name in ("output", "resume", "overwrite"))
    if output.is_file() and os.path.isfile(prompts) and output.samefile(prompts):  # noqa: PTH113
        raise AutotuneError(f"{output} is the input; choose another file for -o.")
    if str(output) == "-" and click.get_current_context().params["as_json"]:
        raise AutotuneError("-o - and --json both write to stdout; drop one of them.")
    with _hosts(options) as hosts:
        if writes := not hosts or hosts.is_first:
            check_output(output, resume, overwrite)
        with open_dataset(prompts, options, scoring) as dataset, status() as update:
            if hosts:
                require_one_job(
                    hosts, {"input": dataset.digest, "fields in its input": dataset.digest_of_fields} | _common()
                )
            meter = Meter(update if writes else lambda _: None, "requests", dataset.count)
            with resumable(output, meter):
                runner = make_runner(model, options, update, meter, dataset, hosts)
                stdout = hosts.stdout if hosts else 1
                open_output = functools.partial(Output, output, resume=resume, overwrite=overwrite, stdout=stdout)
                summary = run_file(runner, dataset, open_output, not is_stream(output), meter.on_done, hosts)
    errors = f", {summary['errors']} of them errors" if summary["errors"] else ""
    lines = f"{summary['requests']:,} results{errors}, in {output}", describe_run(summary)
    show = note if str(output) in ("-", "/dev/stdout") else say
    failed = summary["errors"] == summary["requests"]
    return Reply(summary | {"output": str(output)}, lambda: list(map(show, lines * writes)), int(failed))


@click.command()
@click.argument("model")
@click.argument("prompts")
@_file_options
@option("--choices", metavar="A,B", multiple=True, callback=_commas, help="Score these texts in place of generating.")
@option("-n", "--n", type=int, help="Samples for each request.  [default: 1]")
@option("--logprobs", is_flag=True, help="Give each token's log-probability.")
@option("--top-logprobs", type=int, metavar="K", help="And those of the K likeliest tokens, up to 20.")
@option("--keep-special-tokens", is_flag=True, help="Leave special tokens in the text, but for the stop token.")
@option(
    "--last-assistant",
    type=click.Choice(["keep", "continue", "replace"]),
    help="Where a chat ends with the assistant: add a turn (default), go on with that one, or answer again.",
)
@job_options
@framed
def run(model: str, prompts: str, **options: Any) -> Reply:
    """Complete every prompt, at the largest batch that fits.

    PROMPTS is JSON, JSONL, CSV, TSV, Parquet or text with a prompt on each line, and may be gzipped; - is stdin.
    """
    return _run_job(model, prompts, options, scoring=False)


@click.command()
@click.argument("model")
@click.argument("texts")
@_file_options
@_input_options
@shared.flags_other_than("hosts", "max_output_length", "top_logits")
@shared.cache_options
@shared.search_options
@framed
def score(model: str, texts: str, **options: Any) -> Reply:
    """Give the log-probability of each token of every text. TEXTS is read as `run` reads PROMPTS."""
    return _run_job(model, texts, options | {"max_output_length": 1}, scoring=True)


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
