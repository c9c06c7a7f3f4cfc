"""`group=`, `pool=` and `per=`, which work in the same way for every metric."""
