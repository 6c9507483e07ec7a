"""From finished tasks to results."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from autotune.batch import openai
from autotune.batch.tasks import RequestTask, Work
from autotune.checkpoints.tokenizer import Tokenizer
from autotune.workloads.job import Job


@dataclass(frozen=True)
class Completion:
    index: int
    """The request's place in the input, from 0."""
    id: Any
    text: str
    token_ids: list[int]
    """With the stop token, if one came."""
    finish_reason: Literal["stop", "length", "error"]
    error: str | None = None
    top_token_ids: list[list[int]] | None = field(default=None, repr=False)
    top_logits: list[list[float]] | None = field(default=None, repr=False)
    """For each step, the model's largest logits, before temperature and bans."""
    logprobs: list[float] | None = field(default=None, repr=False)
    """Of each of `token_ids`, by the model's own logits."""
    top_logprobs: list[list[dict[str, Any]]] | None = field(default=None, repr=False)
    choice: str | None = field(default=None, repr=False)
    choice_logprobs: dict[str, float] | None = field(default=None, repr=False)
    samples: list[dict[str, Any]] | None = field(default=None, repr=False)
    """With `n` above 1. The fields above repeat the first."""
    kept: dict[str, Any] | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """A line of the output file."""
        return {name: value for name, value in vars(self).items() if value is not None}


class Completer:
    def __init__(self, job: Job, tokenizer: Tokenizer, scoring: bool) -> None:
        self._job, self._tokenizer, self._scoring = job, tokenizer, scoring
        # After a lead, so that a first space is kept.
        self._piece = functools.cache(lambda token: tokenizer.decode([token], [token], keep_special=True))

    def _stop_string_in(self, tokens: list[int], strings: tuple[str, ...]) -> str | None:
        """The first in their text."""
        text = self._tokenizer.decode(tokens, tokens[:1], keep_special=True) if strings else ""
        return min((each for each in strings if each in text), key=text.index, default=None)

    def stops(self, task: Any) -> bool:
        """Whether a `RequestTask`'s last token is a stop token, or completes a stop string."""
        if task.tokens[-1] in task.settings.stop:
            return True
        if not (strings := task.settings.stop_strings):
            return False
        longest = max(len(each.encode(errors="replace")) for each in strings)
        return self._stop_string_in(task.tokens[-1 - longest :], strings) is not None

    @property
    def failure(self) -> str:
        """Why a task has `failed`."""
        dtype = self._job.spec.storage.dtype
        if dtype == "float16":
            return "The model's numbers overflow float16 on this request; run it with --dtype bfloat16 or float32."
        return f"The model's logits are not finite in {dtype} on this request; check its weights for NaN or infinity."

    def _sample(self, task: RequestTask) -> dict[str, Any]:
        settings = task.settings
        stopped, lead = task.tokens[-1] in settings.stop, task.prompt[-8:].tolist()
        text = self._tokenizer.decode(task.tokens[:-1] if stopped else task.tokens, lead, settings.keep_special_tokens)
        if string := self._stop_string_in(task.tokens, settings.stop_strings):
            stopped, text = True, text.partition(string)[0]
        sample: dict[str, Any] = {
            "text": text,
            "token_ids": task.tokens,
            "finish_reason": "stop" if stopped else "length",
        }
        if task.top_ids:
            sample |= {
                "top_token_ids": np.array(task.top_ids).tolist(),
                "top_logits": np.array(task.top_logits).tolist(),
            }
        if settings.logprobs:
            sample["logprobs"] = task.logprobs
        if settings.top_logprobs:
            sample["top_logprobs"] = [
                [{"token_id": token, "token": self._piece(token), "logprob": value} for token, value in step]
                for step in task.top_logprobs
            ]
        return sample

    def _best_choice(self, work: Work) -> dict[str, Any]:
        found = {
            (*task.prompt[len(work.prompt) : position + 1].tolist(), token): value
            for task in work.tasks
            for (position, token), value in zip(task.targets.tolist(), task.logprobs, strict=True)  # type: ignore[union-attr]
        }
        steps = {
            choice: [found[tuple(tokens[: end + 1])] for end in range(len(tokens))]
            for choice, tokens in work.choices.items()
        }
        totals = {choice: sum(values) for choice, values in steps.items()}
        best = max(totals, key=totals.__getitem__)
        said = {"text": best, "token_ids": work.choices[best], "finish_reason": "stop"}
        logprobs = steps[best] if work.tasks[0].settings.logprobs else None
        return said | {"choice": best, "choice_logprobs": totals, "logprobs": logprobs}

    def completion(self, work: Work) -> Completion:
        start, kept = (work.index, work.request.id), work.request.kept
        if work.error:
            return Completion(*start, "", [], "error", work.error, kept=kept)
        if work.choices:
            return Completion(*start, **self._best_choice(work), kept=kept)
        count = work.tasks[0].settings.n
        samples = list(map(self._sample, work.tasks)) * (count // len(work.tasks))
        return Completion(*start, **samples[0], samples=samples if count > 1 else None, kept=kept)

    def line(self, work: Work) -> dict[str, Any]:
        """Of the output file."""
        request = work.request
        if self._scoring:
            scores = {"token_ids": list(work.prompt), "logprobs": [x for task in work.tasks for x in task.logprobs]}
            found = {"token_ids": [], "logprobs": [], "error": work.error} if work.error else scores
            line = {"index": work.index, "id": request.id, **found, "kept": request.kept}
            return {name: value for name, value in line.items() if value is not None}
        completion = self.completion(work)
        if request.batch_line:
            return openai.write_line(
                request.batch_line, completion, len(work.prompt), self._job.checkpoint.name, self._piece
            )
        return completion.to_dict()
