"""What to compile for, and its memory budget. Importing this package does not import JAX."""
