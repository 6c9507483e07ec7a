"""The lines of OpenAI's batch files, in and out."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autotune.batch import fields as known

if TYPE_CHECKING:
    from autotune.batch.completions import Completion

_CHAT, _TEXT = "/chat/completions", "/completions"
_OF_NO_CONSEQUENCE = (
    *("model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
_KNOWN = {"messages", "prompt", *known.APPLIED, *known.NOT_APPLIED, *_OF_NO_CONSEQUENCE}


@dataclass(frozen=True)
class BatchLine:
    custom_id: Any
    body: Mapping[str, Any]
    problem: str

    @property
    def is_chat(self) -> bool:
        return "messages" in known.lower_keys(self.body)


def read_line(fields: Mapping[str, Any], ignored: Collection[str]) -> BatchLine | None:
    """A body holds no data of the user's, so any field in it that is unknown was meant to change something."""
    if not (isinstance(body := fields.get("body"), Mapping) and ("custom_id" in fields or "url" in fields)):
        return None
    url, problem = str(fields.get("url") or _CHAT), ""
    names = (str(name).strip().lower() for name, value in body.items() if not known.is_empty(value))
    if not url.rstrip("/").endswith(_TEXT):
        problem = f"autotune does not serve the url {url:.80}; use /v1{_CHAT} or /v1{_TEXT}."
    elif unknown := [name for name in names if name not in _KNOWN and name not in ignored]:
        problem = f"autotune does not apply {', '.join(unknown)}; take that out, or pass --ignore {unknown[0]}."
    return BatchLine(fields.get("custom_id"), body, problem)


Piece = Callable[[int], str]


def _chat_logprobs(sample: Mapping[str, Any], piece: Piece) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = piece(token)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    steps = itertools.zip_longest(sample["token_ids"], sample["logprobs"], sample.get("top_logprobs", ()), fillvalue=())
    content = [
        entry(token, logprob) | {"top_logprobs": [entry(each["token_id"], each["logprob"]) for each in top]}  # type: ignore[arg-type]
        for token, logprob, top in steps
    ]
    return {"content": content, "refusal": None}


def _text_logprobs(sample: Mapping[str, Any], piece: Piece) -> dict[str, Any]:
    tokens, steps = list(map(piece, sample["token_ids"])), sample.get("top_logprobs")
    return {
        "tokens": tokens,
        "token_logprobs": sample["logprobs"],
        "top_logprobs": steps and [{piece(each["token_id"]): each["logprob"] for each in top} for top in steps],
        "text_offset": list(itertools.accumulate(map(len, tokens[:-1]), initial=0)),
    }


def _choice(number: int, sample: Mapping[str, Any], is_chat: bool, piece: Piece) -> dict[str, Any]:
    logprobs = (_chat_logprobs if is_chat else _text_logprobs)(sample, piece) if "logprobs" in sample else None
    said = {"message": {"role": "assistant", "content": sample["text"], "refusal": None}}
    own = {
        name: sample[name] for name in ("token_ids", "top_token_ids", "top_logits", "choice_logprobs") if name in sample
    }
    ending = {"logprobs": logprobs, "finish_reason": sample["finish_reason"]}
    return {"index": number, **(said if is_chat else {"text": sample["text"]}), **ending, **own}


def write_line(
    line: BatchLine, completion: "Completion", prompt_tokens: int, model: str, piece: Piece
) -> dict[str, Any]:
    """It holds no clock time, so that a job gives the same file whenever it runs. Resuming needs `index`."""
    number, whole = completion.index, completion.to_dict()
    start = {"index": number, "id": f"batch_req_{number}", "custom_id": line.custom_id}
    kept = {"kept": completion.kept} if completion.kept else {}
    if completion.error:
        return start | {"response": None, "error": {"code": "invalid_request", "message": completion.error}} | kept
    samples = completion.samples or [whole]
    generated = sum(len(sample["token_ids"]) for sample in samples)
    body = {
        "id": f"{'chatcmpl' if line.is_chat else 'cmpl'}-{number}",
        "object": "chat.completion" if line.is_chat else "text_completion",
        "created": 0,
        "model": model,
        "choices": [_choice(at, sample, line.is_chat, piece) for at, sample in enumerate(samples)],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
        },
    }
    return start | {"response": {"status_code": 200, "request_id": f"req_{number}", "body": body}, "error": None} | kept
