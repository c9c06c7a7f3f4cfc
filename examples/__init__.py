"""Runnable examples. The tests run each one."""
