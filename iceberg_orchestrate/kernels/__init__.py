"""Computation on Arrow columns, for readers and writers alike."""
