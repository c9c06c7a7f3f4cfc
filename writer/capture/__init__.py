"""Copies and checks one batch, on the caller's thread."""
