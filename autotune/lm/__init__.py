"""Language models: one decoder, a translator per family, checkpoints and tokenizers.

The modules that describe a model import no JAX, so that an answer from the cache does not wait for it.
"""
