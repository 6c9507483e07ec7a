"""The cache service beside nginx, with 32 clients on loopback: python -m benchmarks.service"""

import contextlib
import http.client
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import report, resident
from tests.servers import nginx, service

CLIENTS, MEGABYTE = 32, os.urandom(10**6)


def transfer(url: str, method: str, number: int, megabytes: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)) as connection:
        body = [MEGABYTE] * megabytes if method == "PUT" else None
        connection.request(method, f"/{number:064x}", body, {"Content-Length": str(megabytes * 10**6)} if body else {})
        response = connection.getresponse()
        pieces = [piece == MEGABYTE for piece in iter(lambda: response.read(10**6), b"")]
        return response.status < 300 and (method == "PUT" or pieces == [True] * megabytes)


def load(url: str, server: psutil.Process, megabytes: int) -> dict[str, Any]:
    figures, peak, errors = {}, 0, 0
    with ThreadPoolExecutor(CLIENTS) as pool:
        for method, count in (("PUT", CLIENTS), ("GET", CLIENTS * max(1, 30 // megabytes))):
            start = time.perf_counter()
            jobs = [pool.submit(transfer, url, method, number % CLIENTS, megabytes) for number in range(count)]
            while wait(jobs, 0.05).not_done:
                peak = max(peak, resident(server))
            figures[f"{method.lower()}_mb_per_second"] = count * megabytes / (time.perf_counter() - start)
            errors += sum(not job.result() for job in jobs)
    return figures | {"errors": errors, "peak_mib": peak / 2**20}


def main() -> None:
    figures = {}
    for name, start in (("autotune", service), ("nginx", nginx)):
        with tempfile.TemporaryDirectory() as folder, start(Path(folder, name)) as (url, server):
            figures[name] = {f"{size} MB": load(url, psutil.Process(server.pid), size) for size in (1, 10, 100)}
    report(figures)


if __name__ == "__main__":
    main()
