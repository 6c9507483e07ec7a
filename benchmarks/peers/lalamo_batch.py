"""lalamo's answer to the main job. It runs in an environment of its own: pip install lalamo==0.6.4 jax==0.9.0"""

import contextlib
import json
import sys

import jax.numpy as jnp
from lalamo import model_import
from lalamo.model_import.decoder_configs import HFLlamaConfig
from lalamo.model_import.model_specs.common import ModelSpec
from lalamo.speculator import estimator

repository = sys.argv[1]
names = dict.fromkeys(("vendor", "family", "name", "size"), repository)
rounds: list[object] = []
with contextlib.redirect_stdout(sys.stderr):
    described = ModelSpec(repo=repository, config_type=HFLlamaConfig, quantization=None, use_cases=(), **names)
    imported = model_import.import_model(described, precision=jnp.float32)
    batch = estimator.estimate_batchsize_from_memory(imported.model, 512, 128, 8, 2**33, progress=rounds.append)
print(json.dumps({"batch_size": batch, "compiles": len(rounds)}))
