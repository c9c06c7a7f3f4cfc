"""Turns logged samples into what the page draws."""
