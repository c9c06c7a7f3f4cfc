"""The jobs that the tests launch. Each takes a folder, and evaluates into its `evals`."""
