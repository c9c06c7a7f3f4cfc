"""Turns metrics' names and the config file into a plan of what to compute."""
