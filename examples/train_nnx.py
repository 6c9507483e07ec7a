"""Train a Flax NNX model at a batch that does not fit whole: python examples/train_nnx.py"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import autotune


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden, self.output = nnx.Linear(32, 512, rngs=rngs), nnx.Linear(512, 10, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.output(self.dropout(nnx.gelu(self.hidden(x))))


def loss(model: Classifier, batch: dict[str, jax.Array]) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["label"]).mean()


def make_batch(rows: int) -> dict[str, jax.Array]:
    x = jax.random.normal(jax.random.key(0), (rows, 32))
    return {"x": x, "label": jnp.argmax(x[:, :10], axis=1)}


model = Classifier(nnx.Rngs(0))
fitted = autotune.fit(loss, model, make_batch, optimizer=optax.adamw(1e-2), batch_size=4096, memory="8MiB")
print(*fitted.changes, sep="\n")
state, batch = fitted.init(model), make_batch(4096)
for _ in range(5):
    model, state, value = fitted.step(model, state, batch)
    print(f"loss {value:.3f}")

model.eval()
logits = autotune.batched(model, memory="1MiB")(batch["x"])
print(f"accuracy {(logits.argmax(1) == batch['label']).mean():.2f}")
