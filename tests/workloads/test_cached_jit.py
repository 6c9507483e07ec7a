import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import autotune
from autotune.store import admin
from tests.support import python

SCRIPT = """
import jax, jax.numpy as jnp, numpy as np, autotune
compiles = []
jax.monitoring.register_event_duration_secs_listener(lambda e, s, **_: "backend_compile" in e and compiles.append(e))
solve = autotune.cached_jit(lambda a, b: jnp.linalg.solve(a, b) * {})
print(np.asarray(solve(np.eye(3, dtype="float32") * 2, np.ones(3, "float32"))).sum(), len(compiles))
"""


def test_a_new_process_compiles_nothing_even_with_lapack_until_the_function_changes(empty_cache, tmp_path):
    theirs = {"JAX_COMPILATION_CACHE_DIR": tmp_path / "jax", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    printed = [python("-c", SCRIPT.format(factor), env=theirs).stdout.split() for factor in (2, 2, 4)]
    assert printed == [["3.0", "1"], ["3.0", "0"], ["6.0", "1"]]


def test_it_behaves_as_jit_does(empty_cache):
    def scaled(tree, power, *, shift=0.0):
        return {"y": tree["x"] ** power + shift, "name": "kept"}

    cached = autotune.cached_jit(scaled, static_argnums=1)
    for size, power, shift in ((2, 2, 1.0), (2, 2, 5.0), (3, 2, 1.0), (2, 3, 1.0)):
        result = cached({"x": jnp.full(size, 2.0)}, power, shift=shift)
        assert (result["y"].tolist(), result["name"]) == ([2**power + shift] * size, "kept")
    assert admin.stats()["executables"] == 3
    assert jax.grad(lambda x: cached({"x": x}, 2)["y"])(3.0) == 6.0

    donated = jnp.ones(8) + 1
    assert autotune.cached_jit(jnp.negative, donate_argnums=0)(donated).sum() == -16
    assert donated.is_deleted()
    draw = autotune.cached_jit(lambda key: jax.random.normal(key, (2,)))
    np.testing.assert_array_equal(draw(jax.random.key(1)), jax.random.normal(jax.random.key(1), (2,)))


def test_static_values_that_are_equal_but_of_other_types_are_other_programs():
    scale = autotune.cached_jit(lambda x, by: x * by, static_argnums=1)
    assert [scale(np.ones(2, np.int32), by).dtype for by in (2, 2.0)] == ["int32", "float32"]


def test_each_call_follows_the_default_device_the_ambient_mesh_and_jaxs_settings():
    def ones(x):
        return x + jnp.ones(4)

    def where(result):
        return result.sharding.device_set, getattr(result.sharding, "mesh", None)

    cached, jitted, devices = autotune.cached_jit(ones), jax.jit(ones), jax.devices()
    meshes = (Mesh(np.array(some), ("data",)) for some in (devices[:2], devices[:1:-1]))
    contexts = [(jax.default_device, devices[n]) for n in (0, 1, 2)] + [(jax.set_mesh, mesh) for mesh in meshes]
    movable, committed = jnp.zeros(4), jax.device_put(jnp.zeros(4), devices[3])
    for enter, value in contexts:
        with enter(value):
            for x in (np.zeros(4, "float32"), movable, *[committed] * (enter is jax.default_device)):
                assert where(cached(x)) == where(jitted(x)), (value, x)
    assert cached(np.zeros(4, "int32")).dtype == "float32"
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        cached(np.zeros(4, "int32"))


@pytest.mark.filterwarnings("ignore:.*with mesh:DeprecationWarning")
def test_the_older_with_mesh_is_followed_too():
    spread = autotune.cached_jit(lambda x: jax.lax.with_sharding_constraint(x + 1, jax.P("data")))
    for devices in (jax.devices()[:2], jax.devices()[2:]):
        with Mesh(np.array(devices), ("data",)):
            assert spread(np.ones(4, "float32")).devices() == set(devices)


def test_a_reference_from_outside_is_refused_and_not_left_as_it_was():
    with pytest.raises(autotune.AutotuneError, match="jax.Ref"):
        autotune.cached_jit(lambda total, x: jax.ref.addupdate(total, ..., x))(jax.new_ref(jnp.zeros(4)), jnp.ones(4))
