"""Finds the attempts under a root, and notices which have changed or fallen silent."""
