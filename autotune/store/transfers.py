"""Copies between the tiers that go on beside the program, and end before its process does."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable

from autotune.errors import printing_errors


class Transfers:
    """One at a time. The thread is no daemon, so Python waits for it, also in a child of `multiprocessing`."""

    def __init__(self) -> None:
        self._reset()
        atexit.register(self.wait)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._waiting: deque[Callable[[], object]] = deque()
        self._idle = threading.Condition()
        self._working = False

    def add(self, transfer: Callable[[], object]) -> None:
        with self._idle:
            self._waiting.append(transfer)
            if self._working:
                return
            self._working = True
        try:
            threading.Thread(target=self._work, name="autotune transfers", daemon=False).start()
        except RuntimeError:  # Python is exiting, and starts no more threads.
            self._work()

    def _work(self) -> None:
        while True:
            with self._idle:
                if not self._waiting:
                    self._working = False
                    self._idle.notify_all()
                    return
                transfer = self._waiting.popleft()
            with printing_errors("A copy between the tiers of the cache failed"):
                transfer()

    def wait(self) -> None:
        with self._idle:
            self._idle.wait_for(lambda: not self._working)


transfers = Transfers()
