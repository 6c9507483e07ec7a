"""Text to tokens and back."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tokenizers

from autotune.checkpoints.chat import ChatOptions, render_chat
from autotune.errors import AutotuneError, first_line, warn

_PLAIN_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "special": False}


def _with_added_tokens(definition: Mapping[str, Any], added: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """None where it already has them. An entry with no id only marks a token as special, and is second to any other."""
    before = {token["content"]: token for token in definition.get("added_tokens", ())}
    after, vocabulary = dict(before), definition["model"]["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {piece: n for n, (piece, _) in enumerate(vocabulary)}
    unused = max([len(ids) - 1, *(token["id"] for token in before.values())]) + 1
    for token in added:
        text = token["content"]
        if "id" in token or text not in after:
            defaults = {"id": ids.get(text, unused), **_PLAIN_TOKEN, "normalized": not token.get("special")}
            known = {key: value for key, value in token.items() if key in defaults or key == "content"}
            after[text] = defaults | after.get(text, {}) | known
            unused = max(unused, after[text]["id"] + 1)
    return None if after == before else {**definition, "added_tokens": sorted(after.values(), key=lambda t: t["id"])}


class Tokenizer:
    def __init__(
        self,
        definition: str,
        template: str | None,
        special: Mapping[str, str],
        where: str,
        added: Sequence[Mapping[str, Any]] = (),
        tool_template: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`definition` is a `tokenizer.json`, and `added` holds more entries for its `added_tokens`.

        `special` maps names such as `eos_token` to their text. `tool_template` fetches the one named `tool_use`.
        """
        self.tool_template = functools.cache(tool_template)
        self.definition, self.template, self.special = definition, template, special
        try:
            whole = json.loads(definition)
            if amended := _with_added_tokens(whole, added):
                whole, self.definition = amended, json.dumps(amended, ensure_ascii=False)
            # A stored truncation would cut long prompts in silence.
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(whole | {"truncation": None, "padding": None}))
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded  # A step from tokenizers 1.0.
        except Exception as error:  # Before 1.0 that is the type that tokenizers raises.
            raise AutotuneError(f"{where} holds no usable tokenizer ({first_line(error)}); fetch it again.") from error
        for token in added:
            if (found := self._tokenizer.token_to_id(token["content"])) != token.get("id", found):
                warn(
                    f"The added token {token['content']!r:.60} gets id {found} from {where}, as in transformers, "
                    f"and not the stated {token['id']}; save the tokenizer again to be sure of it."
                )

    @property
    def end_token(self) -> int | None:
        return self._tokenizer.token_to_id(self.special["eos_token"]) if self.special.get("eos_token") else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise AutotuneError("The text holds half of a surrogate pair; repair its \\u escapes.") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def template_for(self, options: ChatOptions) -> str:
        template = (self.tool_template() if options.tools else None) or self.template
        if not isinstance(template, str):
            raise AutotuneError(
                "This model has no chat template; give plain text as `prompt`, or use its chat variant."
            )
        return template

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], options: ChatOptions | None = None) -> list[int]:
        options = options or ChatOptions()
        text = render_chat(self.template_for(options), messages, self.special, options)
        return self.encode(text, add_special_tokens=False)

    def encode_after(self, text: str, before: Sequence[int]) -> list[int]:
        """The tokens that `text` adds to `before`. Encoded alone, it would gain a space under SentencePiece."""
        lead = self.decode(before[-16:], keep_special=True)
        start, whole = (self.encode(each, add_special_tokens=False) for each in (lead, lead + text))
        return whole[len(start) :] if whole[: len(start)] == start else self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int], after: Sequence[int] = (), keep_special: bool = False) -> str:
        """The text that `tokens` add to `after`. Decoded alone, a SentencePiece token loses its leading space."""
        lead, decode = list(after[-8:]), functools.partial(self._tokenizer.decode, skip_special_tokens=not keep_special)
        before, whole = decode(lead), decode([*lead, *tokens])
        return whole.removeprefix(before) if whole.startswith(before) else decode(list(tokens))
