"""Run from the checkout's root as `python -m benchmarks.NAME`. Each prints one JSON object."""
