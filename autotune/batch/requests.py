"""Requests in the forms that people have them, and their results."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

from autotune.errors import AutotuneError, whole_number

_HOLDS = {
    "prompt": "text",
    **dict.fromkeys(("messages", "conversation", "conversations"), "a list of messages"),
    "token_ids": "a list of whole numbers",
}
COLUMNS = tuple(_HOLDS)
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
# Fields that change the answer in OpenAI's API, vLLM or transformers, with the values at which they change nothing.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens", "max_length")),
    **dict.fromkeys(("temperature", "top_p", "top_k", "min_p", "typical_p", "do_sample", "seed", "logit_bias")),
    **dict.fromkeys(("stop", "stop_strings", "stop_sequences", "stop_token_ids", "stop_tokens", "banned_tokens")),
    **dict.fromkeys(("bad_words", "allowed_token_ids", "sampling_params", "generation_config", "extra_body")),
    **dict.fromkeys(("system", "system_prompt", "tools", "tool_choice", "functions", "function_call", "documents")),
    **dict.fromkeys(("chat_template", "chat_template_kwargs", "enable_thinking", "reasoning_effort", "suffix")),
    **dict.fromkeys(("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice")),
    **dict.fromkeys(("guided_grammar", "image", "images", "audio", "video", "truncate_prompt_tokens")),
    **dict.fromkeys(("n", "best_of", "num_beams", "num_return_sequences", "repetition_penalty"), 1),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_tokens", "min_new_tokens", "top_logprobs"), 0),
    **dict.fromkeys(("logprobs", "echo", "ignore_eos", "continue_final_message"), False),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), True),
}
_NOT_APPLIED_IN_A_MESSAGE = dict.fromkeys(
    ("reasoning_content", "reasoning", "thinking", "function_call", "tools", "images", "audio", "prefix")
)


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

    def to_dict(self) -> dict[str, Any]:
        """A line of the output file."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Request:
    content: Any
    """Text, messages or token ids, as they came."""
    column: str | None = None
    id: Any = None
    max_output_length: Any = None
    where: str = ""
    """For messages: `line 3`."""
    unapplied: tuple[str, ...] = ()
    """Its fields that ask for what is not done."""


def _lower_keys(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items()} | dict(record)


def _unapplied(fields: Mapping[str, Any], neutral: Mapping[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        if name in neutral and value is not None:
            changes = len(value) > 0 if isinstance(value, Sized) else value == value and value != neutral[name]
            yield from [name] * bool(changes)  # An empty cell is NaN to pandas.


def _unapplied_in_messages(content: Any) -> Iterator[str]:
    for turn in content if isinstance(content, list | tuple) and content and isinstance(content[0], Mapping) else ():
        if isinstance(turn, Mapping) and len(turn) > 2:
            yield from (f"{name} in a message" for name in _unapplied(_lower_keys(turn), _NOT_APPLIED_IN_A_MESSAGE))


def make_request(record: Any, column: str | None = None, where: str = "") -> Request:
    """Find a record's prompt. This fails only if there is no telling which of its fields that is."""
    if isinstance(record, Request):
        return record
    if not isinstance(record, Mapping):
        return Request(record, where=where, unapplied=tuple(_unapplied_in_messages(record)))
    fields = _lower_keys(record)
    wanted = COLUMNS if column is None else [column if column in fields else column.lower()]
    present = [name for name in wanted if name in fields]
    filled = [name for name in present if fields[name] is not None] or present[:1]
    if not filled:
        raise AutotuneError(
            f"there is no {' or '.join(wanted)}, only {', '.join(map(str, list(record)[:20])) or 'an empty object'}; "
            "name the one to read with --column."
        )
    if len(filled) > 1:
        raise AutotuneError(f"there are both {' and '.join(filled)}; choose one with --column.")
    content = fields[filled[0]]
    others = (name for name in _unapplied(fields, _NOT_APPLIED) if name != filled[0].lower())
    unapplied = (*others, *_unapplied_in_messages(content))
    return Request(content, filled[0], fields.get("id"), fields.get("max_output_length"), where, unapplied)


def _message(turn: Any) -> dict[str, Any]:
    fields = _lower_keys(turn) if isinstance(turn, Mapping) else {}
    role, content = fields.get("role") or fields.get("from"), fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not (isinstance(content, str) or fields.get("tool_calls")):
        raise AutotuneError("Each message needs a role and text, as role and content or as from and value.")
    extra = {key: fields[key] for key in ("name", "tool_calls", "tool_call_id") if fields.get(key)}
    return {"role": _ROLES.get(role := role.strip().lower(), role), "content": content or "", **extra}


def read_content(request: Request) -> str | list[dict[str, Any]] | list[int]:
    content = request.content.tolist() if hasattr(request.content, "tolist") else request.content
    if isinstance(content, str) and request.column not in COLUMNS[1:]:
        return content
    if isinstance(content, str) or not isinstance(content, Sequence) or not content:
        expected = _HOLDS.get(request.column or "", "text, messages or token ids")
        raise AutotuneError(f"{request.column or 'A request'} must be {expected}, not {content!r:.40}.")
    if request.column == "token_ids" or (request.column not in COLUMNS and isinstance(content[0], Integral)):
        return [whole_number("A token id", token, 0) for token in content]
    return list(map(_message, content))
