"""Checkpoints in transformers' layout, in a folder or on the Hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.checkpoints.base import Tensors, refuse_pointer
from autotune.checkpoints.hub import HubFiles
from autotune.documents import read_json
from autotune.errors import AutotuneError
from autotune.lm.config import ModelConfig, read_config
from autotune.lm.settings import Settings

if TYPE_CHECKING:
    from autotune.checkpoints.tokenizer import Tokenizer

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class FolderCheckpoint:
    name: str
    config: ModelConfig
    files: Path | HubFiles
    origin: HubFiles | None = None
    """Where to look for a newer config before a run."""

    @staticmethod
    def from_config(name: str, path: Path) -> "FolderCheckpoint":
        return FolderCheckpoint(name, read_config(read_json(path), str(path)), path.parent)

    @staticmethod
    def from_hub(name: str, files: HubFiles, refresh: bool = False) -> "FolderCheckpoint":
        path = files.get("config.json", refresh=refresh)
        if path is None:
            raise AutotuneError(
                f"{files.repository} has no config.json; for GGUF, download the file and give its path."
            )
        config = read_config(read_json(path), f"config.json of {files.repository}")
        return FolderCheckpoint(name, config, files.pinned(path), None if refresh else files)

    def current(self) -> "FolderCheckpoint":
        return self.from_hub(self.name, self.origin, refresh=True) if self.origin else self

    def _file(self, name: str, essential: bool = False) -> Path | None:
        if isinstance(self.files, HubFiles):
            return self.files.get(name, essential)
        return self.files / name if (self.files / name).is_file() else None

    def _settings(self, name: str) -> Settings:
        path = self._file(name)
        return Settings(read_json(path) if path else {}, f"{name} of {self.name}")

    def _required(self, name: str, remedy: str) -> Path:
        if (path := self._file(name, essential=True)) is None:
            raise AutotuneError(f"{self.name} has no {name}; {remedy}.")
        refuse_pointer(path)
        return path

    def tensors(self) -> Tensors:
        from autotune.checkpoints.safetensors_files import SafetensorsFiles

        index = Settings({}, "") if self._file(WEIGHTS) else self._settings(INDEX)
        names = sorted(set(map(str, index.section("weight_map").values.values())))
        if any(Path(name).name != name for name in names):
            raise index.error("shards must be files beside the index; repair it or download it again.")
        remedy = "download the missing shard" if names else "only checkpoints with safetensors weights can be run"
        return SafetensorsFiles([self._required(name, remedy) for name in names or [WEIGHTS]])

    def tokenizer(self) -> "Tokenizer":
        from autotune.checkpoints.tokenizer import Tokenizer

        path = self._required("tokenizer.json", "save one there with transformers' AutoTokenizer.save_pretrained")
        config = self._settings("tokenizer_config.json")
        named = self._settings("special_tokens_map.json").values | {k: v for k, v in config.values.items() if v}  # type: ignore[operator]
        special: dict[str, Any] = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in named.items()
            if key.endswith("_token") and isinstance(value, dict | str)
        }
        if file := self._file("chat_template.jinja"):
            template = file.read_text(encoding="utf-8-sig", errors="replace")
        else:
            template = config.get("chat_template") or self._settings("chat_template.json").get("chat_template")
        if isinstance(template, list):
            defaults = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
            template = next(defaults, {}).get("template")
        return Tokenizer(path.read_text(encoding="utf-8-sig", errors="replace"), template, special, str(path))

    def generation_config(self) -> Settings:
        return self._settings("generation_config.json")
