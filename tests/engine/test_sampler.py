import jax
import numpy as np

from autotune.engine.sampler import allowed_scores, make_sampling, sample


def kept_by_sorting(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits)[: top_k or None]
    probs = np.exp((logits[order] - logits.max()).astype(np.float64) / temperature)
    probs /= probs.sum()
    return set(order[(np.cumsum(probs) - probs < top_p + (top_p == 1)) & (probs >= min_p * probs[0])].tolist())


def test_filters_keep_what_sorting_would():
    rng, filtered = np.random.default_rng(0), jax.jit(allowed_scores)
    for _ in range(300):
        logits = (
            np.array([rng.permutation(100), rng.permutation(100)]) * rng.uniform(0.003, 0.2) + rng.choice([-50, 0, 50])
        ).astype("float32")
        settings = [rng.choice(each) for each in ([0.5, 1, 2], [0, 1, 7, 500], [1e-6, 0.31, 0.9, 1], [0, 0.1, 1])]
        scores = np.asarray(filtered(logits, make_sampling(100, *settings)))
        for row, mine in zip(logits, scores, strict=True):
            assert set(np.flatnonzero(np.isfinite(mine)).tolist()) == kept_by_sorting(row, *settings)


def test_draws_follow_the_distribution_and_never_a_banned_token():
    probs, count = np.array([0.5, 0.25, 0.15, 0.1]), 20000
    logits = np.tile(np.log(probs, dtype="float32"), (count, 1))
    keys, positions = np.ones((count, 2), "uint32"), np.arange(count, dtype="int32")
    drawn = jax.jit(sample)(logits, make_sampling(4, 0.5, banned=[0]), keys, positions)
    expected = np.array([0, *probs[1:] ** 2]) / (probs[1:] ** 2).sum()
    np.testing.assert_allclose(np.bincount(drawn, minlength=4) / count, expected, atol=0.012)
    assert set(np.asarray(jax.jit(sample)(logits, make_sampling(4, 0, banned=[0]), keys, positions))) == {1}
