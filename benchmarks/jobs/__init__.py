"""The evaluation loops that `benchmarks.loop` launches. Each uses a GPU if there is one."""
