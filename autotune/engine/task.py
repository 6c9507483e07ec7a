"""A request as the engine sees it: tokens in, tokens out."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

# In place of a token, where the logits are not finite. It ends the sequence.
NOT_FINITE = -1


@dataclass(slots=True, eq=False)
class Task:
    index: int
    id: Any
    prompt: np.ndarray
    limit: int
    """The most tokens to generate."""
    key: np.ndarray
    """With a position, it decides the random draw there."""
    tokens: list[int] = field(default_factory=list)
    top_ids: list[np.ndarray] = field(default_factory=list)
    top_logits: list[np.ndarray] = field(default_factory=list)
    """For each of `tokens`, where top logits are asked for."""

    @property
    def length(self) -> int:
        return len(self.prompt) + self.limit

    @property
    def failed(self) -> bool:
        return self.tokens[-1:] == [NOT_FINITE]
