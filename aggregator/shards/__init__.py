"""Gives verified access to the rows of one committed evaluation."""
