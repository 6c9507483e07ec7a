"""Size and run a step that takes Flax Linen's TrainState: python examples/train_linen.py"""

import jax
import jax.numpy as jnp
import optax
from flax import linen
from flax.training.train_state import TrainState

import autotune


def make_state() -> TrainState:
    model = linen.Sequential([linen.Dense(512), linen.gelu, linen.Dense(10)])
    params = model.init(jax.random.key(0), jnp.zeros((1, 32)))["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-2))


def make_batch(rows: int) -> dict[str, jax.Array]:
    x = jax.random.normal(jax.random.key(0), (rows, 32))
    return {"x": x, "label": jnp.argmax(x[:, :10], axis=1)}


def train_step(state: TrainState, batch: dict[str, jax.Array]) -> tuple[TrainState, jax.Array]:
    def loss(params: dict[str, jax.Array]) -> jax.Array:
        logits = state.apply_fn({"params": params}, batch["x"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    value, gradients = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=gradients), value


tuned = autotune.tune(train_step, lambda rows: (make_state(), make_batch(rows)), donate_argnums=0, memory="8MiB")
print(f"batch {tuned.batch_size}")
state, batch = make_state(), make_batch(tuned.batch_size)
for _ in range(5):
    state, value = tuned.compiled(state, batch)
    print(f"loss {value:.3f}")
