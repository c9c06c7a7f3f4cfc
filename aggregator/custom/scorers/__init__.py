"""A `Scorer`, and how one call of its function is made, here or in a child process."""
