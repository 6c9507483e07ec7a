"""The user's sampling options, over the checkpoint's defaults."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypedDict

from autotune.checkpoints.base import Checkpoint
from autotune.errors import AutotuneError, warn, whole_number
from autotune.families.settings import Settings

_NOT_APPLIED = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "typical_p": 1,
    "min_new_tokens": 0,
    "begin_suppress_tokens": None,
    "min_length": 0,
    "num_return_sequences": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    **dict.fromkeys(("sequence_bias", "force_words_ids", "forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "exponential_decay_length_penalty", "penalty_alpha")),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "dola_layers", "token_healing", "watermarking_config")),
}


class SamplingOptions(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    banned_tokens: Sequence[int]
    stop_tokens: Sequence[int]
    seed: int


@dataclass(frozen=True)
class SamplingSettings:
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    banned: tuple[int, ...]
    stop: tuple[int, ...]
    seed: int
    stop_strings: tuple[str, ...] = ()


def _within(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise AutotuneError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}.")
    return float(value)


def _stop_strings(config: Settings) -> tuple[str, ...]:
    stated = config.get("stop_strings") or []
    strings = stated if isinstance(stated, list) else [stated]
    if not all(each and isinstance(each, str) for each in strings):
        raise config.error(f"stop_strings must be a text or a list of texts, not {stated!r:.60}.")
    return tuple(strings)


def choose_sampling(checkpoint: Checkpoint, end_token: int | None, options: SamplingOptions) -> SamplingSettings:
    config, vocabulary = checkpoint.generation_config(), checkpoint.config.architecture.vocabulary
    if not config.values:  # As in transformers, older checkpoints keep these settings with the model's.
        config = Settings(checkpoint.config.document, f"config.json of {checkpoint.name}")
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    filters = ("top_k", "top_p", "min_p")
    stored = {key: config.get(key) for key in ("temperature", *filters) if config.get(key) is not None}
    # As in transformers, a checkpoint is greedy unless it says do_sample. Asking for a filter asks for sampling.
    if not (config.flag("do_sample") or any(key in given for key in filters)):
        stored["temperature"] = 0
    values = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0} | stored | given

    def name(key: str) -> str:
        return f"--{key.replace('_', '-')}" if key in given else f"{config.where}: {key}"

    def tokens(flag: str, key: str, *defaults: Any) -> tuple[int, ...]:
        own = [whole_number(flag, token, 0, vocabulary - 1) for token in given.get(key, ())]
        return tuple(
            sorted({*own, *(token for token in defaults if isinstance(token, int) and 0 <= token < vocabulary)})
        )

    phrases = config.get("bad_words_ids") if isinstance(config.get("bad_words_ids"), list) else []
    words = [phrase[0] for phrase in phrases if isinstance(phrase, list) and len(phrase) == 1]
    skipped = [key for key, neutral in _NOT_APPLIED.items() if (config.get(key) or neutral) != neutral]
    if skipped := skipped + ["bad_words_ids of several tokens"] * (len(words) < len(phrases)):
        warn(f"{config.where} sets {', '.join(skipped)}, which autotune does not apply.")
    banned = tokens("--ban-token", "banned_tokens", *config.counts("suppress_tokens"), *words)
    if len(banned) == vocabulary:
        raise AutotuneError("Every token is banned; leave at least one.")
    temperature = _within(name("temperature"), values["temperature"], 0, 1e6)
    return SamplingSettings(
        temperature if temperature > 1e-30 else 0.0,
        whole_number(name("top_k"), 0 if values["top_k"] == -1 else values["top_k"], 0),
        _within(name("top_p"), values["top_p"], 1e-9, 1),
        _within(name("min_p"), values["min_p"], 0, 1),
        banned,
        tokens(
            "--stop-token", "stop_tokens", *checkpoint.config.stop_tokens, *config.counts("eos_token_id"), end_token
        ),
        whole_number("--seed", given.get("seed", 0), 0, 2**64 - 1),
        _stop_strings(config),
    )
