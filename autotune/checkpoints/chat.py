"""Chat templates. They come with a checkpoint, so they run in Jinja's sandbox."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from autotune.errors import AutotuneError, first_line

# transformers marks the assistant's part with this tag, for training. It renders as its contents.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(_GENERATION_TAG.sub(r"\1with\2", template))


def render_chat(template: str, messages: Sequence[Mapping[str, Any]], special: Mapping[str, str]) -> str:
    try:
        return _compile(template).render(special, messages=messages, tools=None, add_generation_prompt=True)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise AutotuneError(f"The model's chat template fails on these messages ({first_line(error)}).") from error
