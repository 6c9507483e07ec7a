"""Train an Equinox model at a batch that does not fit whole: python examples/train_equinox.py"""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import autotune

Batch = tuple[jax.Array, jax.Array]


def loss(model: eqx.nn.MLP, batch: Batch) -> jax.Array:
    x, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(x), labels).mean()


def make_batch(rows: int) -> Batch:
    x = jax.random.normal(jax.random.key(0), (rows, 32))
    return x, jnp.argmax(x[:, :10], axis=1)


model = eqx.nn.MLP(32, 10, width_size=512, depth=1, key=jax.random.key(0))
fitted = autotune.fit(loss, model, make_batch, optimizer=optax.adamw(1e-2), batch_size=4096, memory="8MiB")
print(*fitted.changes, sep="\n")
state, batch = fitted.init(model), make_batch(4096)
for _ in range(5):
    model, state, value = fitted.step(model, state, batch)
    print(f"loss {value:.3f}")
