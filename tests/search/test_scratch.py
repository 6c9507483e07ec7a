"""Memory outside the compiler's plan, against a real process."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autotune
from autotune import AutotuneWarning
from autotune.search import scratch
from tests.support import AS_USERS_RUN_IT, python

MIB = 2**20
# One for each of the CPU's libraries, at sizes where leaving its scratch out breaks the bound.
KINDS = {
    "eigh": 1700,  # First, since what malloc keeps resident of other cases can hold nearly all that it needs.
    "self-attention": 4096,
    "product, wide": 20_000,
    "product, wide, bfloat16": 24_000,
    "convolution, transposed": 400,
    "convolution, depthwise": 128,
    "convolution, 3D": 300,
    "top-k, bfloat16": 16_000,
    "argsort": 12_000,
    "top-k": 32_768,
    "FFT, 2D and back": 600,
    "FFT of a signal": 1024,
}
REAL = """
import json, sys, autotune
from benchmarks.functions import CASES
found = {}
for name, size in json.loads(sys.argv[1]).items():
    case = CASES[name]
    tuned = autotune.tune(case.function, case.make_args, memory="2GiB", max_batch_size=size, multiple_of=size)
    found[name] = tuned.required_bytes, autotune.verify(tuned).observed_bytes["resident memory"]
print(json.dumps(found))
"""


def array(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def breakdown(function, *args, **options):
    return autotune.measure_function(function, lambda _: args, batch_size=1, memory="1TiB", **options).breakdown


def test_real_growth_is_within_what_is_required():
    done = python("-c", REAL, json.dumps(KINDS), env=AS_USERS_RUN_IT)
    assert done.returncode == 0, done.stderr
    for name, (required, real) in json.loads(done.stdout).items():
        assert required / 4 < real <= 1.05 * required + 16 * MIB, name


def attention(x):
    return jax.nn.softmax(x @ x.T) @ x


def test_the_square_of_self_attention_is_counted_whatever_the_options():
    assert autotune.tune(attention, lambda n: array(n, 256), memory="32MiB").batch_size ** 2 * 4 < 32 * MIB
    fusing = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT,LIBRARY_FUSION_TYPE_REDUCE"}
    parts = breakdown(attention, array(8192, 256), compiler_options=fusing)
    assert parts["temporaries"] + parts["scratch"] >= 8192**2 * 4


def test_kernels_in_turn_share_their_scratch_and_kernels_side_by_side_do_not():
    x = array(2**24)
    one = breakdown(jnp.sort, x)["scratch"]
    assert one >= 2**26 - 5 * MIB
    assert breakdown(lambda x: jnp.sort(jnp.sin(jnp.sort(x))), x)["scratch"] == one
    assert breakdown(lambda x, y: (jnp.sort(x), jnp.sort(y)), x, x)["scratch"] >= 2 * one

    def in_a_branch_of_a_loop(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: jax.lax.cond(x[0] > 0, jnp.sort, jnp.sin, x), x)

    assert breakdown(in_a_branch_of_a_loop, x)["scratch"] == one


def test_machines_with_more_cores_count_more_from_the_same_compile_and_a_check_does_not(monkeypatch, autotune_memory):
    def measured(cores):
        monkeypatch.setattr(scratch.os, "sched_getaffinity", lambda _: range(cores))
        return autotune.measure_function(jnp.sort, lambda _: array(64, 2**22), batch_size=1, memory="1TiB")

    two, twelve = measured(2), measured(12)
    assert (twelve.breakdown["scratch"] > 6 * two.breakdown["scratch"] > 0, twelve.compiles) == (True, 0)
    assert sum(twelve.breakdown.values()) == twelve.required_bytes
    assert autotune_memory.assert_under("1TiB", jnp.sort, array(64, 2**22)).breakdown == two.breakdown


def test_an_operation_that_cannot_be_bounded_is_named():
    with pytest.warns(AutotuneWarning, match="the host callback pure_callback.*cannot be bounded"):
        tuned = autotune.tune(lambda x: jax.pure_callback(np.sin, x, x), array, memory="1MiB", max_batch_size=1)
    assert "pure_callback" in tuned.to_dict()["notes"][0]
    text = 'ENTRY %main () -> f32[] {\n  ROOT %a = f32[] custom-call(), custom_call_target="our_kernel"\n}'
    assert scratch.read_scratch(text, "cpu").unbounded == ("our_kernel",)


def test_every_library_call_that_jax_registers_has_a_bound():
    from jaxlib import cpu_sparse, lapack

    for name, *_ in (*lapack.registrations()["cpu"], *cpu_sparse.registrations()["cpu"]):
        lines = ["ENTRY %main () -> f32[] {", "  %a = f32[4,4]{1,0} parameter(0)"]
        lines += [f'  ROOT %b = f32[4,4]{{1,0}} custom-call(%a), custom_call_target="{name}"', "}"]
        assert scratch.read_scratch("\n".join(lines), "cpu").unbounded == ()
