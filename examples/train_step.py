"""Size a training step: autotune estimate --function examples.train_step:factory --memory 1GiB

It needs optax. Running this file sizes the step and then takes it once.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import autotune

OPTIMIZER = optax.adamw(1e-3)
State = tuple[eqx.nn.MLP, optax.OptState]


def make_state() -> State:
    model = eqx.nn.MLP(784, 10, width_size=1024, depth=4, key=jax.random.key(0))
    return model, OPTIMIZER.init(eqx.filter(model, eqx.is_array))


def train_step(state: State, images: jax.Array, labels: jax.Array) -> tuple[State, jax.Array]:
    model, moments = state

    def loss_of(model: eqx.nn.MLP) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(images), labels).mean()

    loss, gradients = eqx.filter_value_and_grad(loss_of)(model)
    updates, moments = OPTIMIZER.update(gradients, moments, eqx.filter(model, eqx.is_array))
    return (eqx.apply_updates(model, updates), moments), loss


def make_args(batch: int) -> tuple[State, jax.Array, jax.Array]:
    """autotune calls this under a trace, so none of it is allocated."""
    return make_state(), jnp.zeros((batch, 784)), jnp.zeros(batch, jnp.int32)


def factory() -> tuple[Callable[..., Any], Callable[[int], Any], dict[str, Any]]:
    return train_step, make_args, {"donate_argnums": 0}


if __name__ == "__main__":
    tuned = autotune.tune(train_step, make_args, donate_argnums=0, memory="128MiB")
    state, loss = tuned.compiled(*make_args(tuned.batch_size))
    print(f"batch {tuned.batch_size}, loss {loss:.3f}")
