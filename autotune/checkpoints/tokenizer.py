"""Text to tokens and back."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from autotune.checkpoints.chat import render_chat
from autotune.errors import AutotuneError, first_line


class Tokenizer:
    def __init__(self, definition: str, template: str | None, special: Mapping[str, str], where: str) -> None:
        """`definition` is a `tokenizer.json`. `special` maps names such as `eos_token` to their text."""
        self.definition, self.template, self.special = definition, template, special
        try:
            # A stored truncation would cut long prompts in silence.
            whole = json.loads(definition) | {"truncation": None, "padding": None}
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(whole))
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded  # A step from tokenizers 1.0.
        except Exception as error:  # Before 1.0 that is the type that tokenizers raises.
            raise AutotuneError(f"{where} holds no usable tokenizer ({first_line(error)}); fetch it again.") from error

    @property
    def end_token(self) -> int | None:
        return self._tokenizer.token_to_id(self.special["eos_token"]) if self.special.get("eos_token") else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise AutotuneError("The text holds half of a surrogate pair; repair its \\u escapes.") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if not isinstance(self.template, str):
            raise AutotuneError(
                "This model has no chat template; give plain text as `prompt`, or use its chat variant."
            )
        return self.encode(render_chat(self.template, messages, self.special), add_special_tokens=False)

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `tokens` add to `after`. Decoded alone, a SentencePiece token loses its leading space."""
        lead = list(after[-8:])
        before, whole = self._tokenizer.decode(lead), self._tokenizer.decode([*lead, *tokens])
        return whole.removeprefix(before) if whole.startswith(before) else self._tokenizer.decode(list(tokens))
