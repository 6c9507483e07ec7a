"""Prompts in, completions out: reading, batching, recovering and resuming."""
