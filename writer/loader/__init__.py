"""Adds ids to a DataLoader's batches. Every use of DataLoader's private parts is here."""
