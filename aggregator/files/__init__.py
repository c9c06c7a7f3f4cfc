"""Imports predictions from files that others wrote, and exports them for others to read."""
