"""The parameters of each config's text model, as transformers builds it: transformers_count.py CONFIG..."""

import json
import sys
from pathlib import Path

import torch
import transformers


def count(path: Path) -> int:
    document = json.loads(path.read_text())
    text = document.get("text_config", document)
    if text["model_type"] == "kimi_k2":  # Its own code is DeepSeek-V3's.
        document = text | {"model_type": "deepseek_v3"}
    config = transformers.AutoConfig.for_model(**document)
    own = config.get_text_config()
    with torch.device("meta"):
        body = transformers.AutoModel.from_config(own)
    tied = document.get("tie_word_embeddings", getattr(own, "tie_word_embeddings", False))
    return sum(each.numel() for each in body.parameters()) + (0 if tied else own.vocab_size * own.hidden_size)


if __name__ == "__main__":
    print(json.dumps({name: count(Path(name)) for name in sys.argv[1:]}))
