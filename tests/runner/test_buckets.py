import random

import numpy as np
import pytest

from autotune.runner.buckets import FEWEST_REQUESTS, Group, Step, in_groups
from autotune.runner.tasks import Task


def tasks(*runs):
    """Each run is how many requests, their prompts' length and their answers'."""
    lengths = [(prompt, limit) for count, prompt, limit in runs for _ in range(count)]
    return [Task(n, None, np.zeros(prompt), limit, np.zeros(2)) for n, (prompt, limit) in enumerate(lengths)]


def steps(weights, room):
    """A slot takes a byte for each token of context."""
    return {context: Step(weights, context, room // context) for context in (64, 128, 256, 512)}


def cut(given, weights, room):
    return {group.context: len(group.tasks) for group in in_groups(iter(given), steps(weights, room), 10_000)}


def test_a_shorter_bucket_is_used_where_it_saves_more_than_its_last_steps_cost():
    given = tasks((100, 10, 50), (40, 400, 100))
    assert cut(given, weights=1000, room=10**6) == {64: 100, 512: 40}  # Reading the cache is the cost.
    assert cut(given, weights=10**6, room=10**6) == {512: 140}  # Reading the weights is, and all fit at once.
    assert cut(given, weights=10**6, room=4096) == {64: 100, 512: 40}  # Short slots make a larger batch.
    assert cut(tasks((31, 10, 50)), weights=1000, room=10**6) == {512: 31}


@pytest.mark.parametrize("seed", range(20))
def test_every_request_is_in_one_bucket_that_holds_it(seed):
    rng = random.Random(seed)
    given = tasks(*((rng.randrange(1, 60), int(256 ** rng.random()), int(256 ** rng.random())) for _ in range(8)))
    groups = list(in_groups(iter(given), steps(int(10 ** rng.uniform(2, 7)), rng.choice([100, 10**4, 10**6])), 150))
    assert sorted(task.index for group in groups for task in group.tasks) == list(range(len(given)))
    for group in groups:
        assert max(task.length for task in group.tasks) <= group.context
        assert group.context == 512 or len(group.tasks) >= FEWEST_REQUESTS
        assert [task.limit for task in group.tasks] == sorted((task.limit for task in group.tasks), reverse=True)


def test_a_batch_is_no_larger_than_its_requests_keep_busy():
    assert Group(512, tasks((50, 8, 100))).useful_slots == 50
    assert Group(512, tasks((1, 8, 100), (200, 8, 10))).useful_slots == 24
    assert Group(512, tasks((1, 8, 100), (5, 8, 10))).useful_slots == 6
