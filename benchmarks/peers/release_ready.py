"""Seconds from the end of the imports until the first release's decoder is ready, through JAX's own cache.

Run it with that release on PYTHONPATH. The environment sets JAX's cache.
"""

import time

import jax
from autotune.lm import layout
from autotune.sizing.job import make_job

devices, start = jax.devices(), time.perf_counter()
job = make_job("smollm2-135m", dtype="float32", max_input_length=512, max_output_length=128)
layout.lower(job.shapes(job.target(), 32), devices).compile()
print(time.perf_counter() - start)
