"""Grouping requests by length, since every slot of a batch pays for the batch's whole context."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from autotune.runner.tasks import Task

DEFAULT_BUCKETS = 4
SHORTEST_CONTEXT = 64
# Fewer requests than this do not repay a compile, so they join the next longer bucket.
FEWEST_REQUESTS = 32


@dataclass(frozen=True)
class Group:
    context: int
    tasks: list[Task]


def ladder(context: int, buckets: int) -> list[int]:
    """The job's context and its halves, shortest first."""
    halves = (-(-context // 2**n) for n in range(buckets - 1, 0, -1))
    return [*(each for each in halves if each >= SHORTEST_CONTEXT), context]


def _group(tasks: list[Task], contexts: list[int]) -> list[Group]:
    by_context = defaultdict(list)
    for task in tasks:
        by_context[next(context for context in contexts if task.length <= context)].append(task)
    groups: list[Group] = []
    carried: list[Task] = []
    for context in contexts:
        carried += by_context[context]
        if len(carried) >= FEWEST_REQUESTS or (carried and context == contexts[-1]):
            groups.append(Group(context, carried))
            carried = []
    return groups


def in_groups(tasks: Iterator[Task], contexts: list[int], window: int) -> Iterator[Group]:
    """Look ahead by `window` requests at a time, which bounds both memory and how far results get out of order."""
    current = None
    while chunk := list(itertools.islice(tasks, window)):
        groups = _group(chunk, contexts)
        # The bucket that is running goes on, and then the one that the output is waiting for.
        for group in sorted(groups, key=lambda each: (each.context != current, min(t.index for t in each.tasks))):
            # Long answers first, so that none is left to run alone at the end.
            group.tasks.sort(key=lambda task: (-task.limit, task.index))
            current = group.context
            yield group


class Queue(Iterator[Task]):
    """The tasks of one bucket. It lets go of each, so that a finished one is freed with its output."""

    def __init__(self, groups: Iterator[Group]) -> None:
        self._groups = groups
        self._waiting: deque[Task] = deque()
        self.broken = False
        """Whether reading the input has failed."""

    def __next__(self) -> Task:
        if not self._waiting:
            self.broken = True
            if group := next(self._groups, None):
                self._waiting.extend(group.tasks)
                group.tasks.clear()
            self.broken = False
        if not self._waiting:
            raise StopIteration
        return self._waiting.popleft()

    def put_back(self, tasks: list[Task]) -> None:
        self._waiting.extendleft(reversed(tasks))
