"""A Flax training script that knows nothing of autotune. It prints the time at which its first step ended."""

import time

import jax
import jax.numpy as jnp
import optax
from flax import linen
from flax.training.train_state import TrainState

VOCABULARY, WIDTH, LAYERS = 1000, 128, 4


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = linen.Embed(VOCABULARY, WIDTH)(tokens)
        for _ in range(LAYERS):
            x += linen.MultiHeadAttention(4)(linen.LayerNorm()(x), mask=linen.make_causal_mask(tokens))
            x += linen.Dense(WIDTH)(linen.gelu(linen.Dense(4 * WIDTH)(linen.LayerNorm()(x))))
        return linen.Dense(VOCABULARY)(linen.LayerNorm()(x))


@jax.jit
def train_step(state: TrainState, tokens: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss(params: dict[str, jax.Array]) -> jax.Array:
        logits = state.apply_fn(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    value, gradients = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=gradients), value


model, batch = Transformer(), jax.random.randint(jax.random.key(0), (8, 65), 0, VOCABULARY)
params = model.init(jax.random.key(1), jnp.zeros((1, 64), int))
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3))
value = float(train_step(state, batch)[1])
print(f"[{time.time()}, {value}]")
