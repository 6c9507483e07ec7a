"""What can be sized: a user's function, and generation with a language model."""
