# Copy to .github/workflows/memory.yml. The project's dependencies must include jax-autotune[gpu-compiler].
name: memory
on:
  pull_request:
  push:
    branches: [main] # Pull requests start from the cache that this fills.
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    env:
      AUTOTUNE_CACHE_DIR: ~/.cache/jax-autotune
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install . # Pin jax there: an upgrade alone can move the figures.
      - uses: actions/cache/restore@v4
        with:
          path: ~/.cache/jax-autotune
          key: autotune-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: autotune-
      - run: autotune check --junit memory.xml
      - if: ${{ !cancelled() }}
        run: autotune cache prune --max-size 1GiB
      - if: ${{ !cancelled() }}
        uses: actions/cache/save@v4
        with:
          path: ~/.cache/jax-autotune
          key: autotune-${{ github.run_id }}-${{ github.run_attempt }}
