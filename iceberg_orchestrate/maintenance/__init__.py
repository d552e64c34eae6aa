"""Keeping tables healthy. No action here changes a row."""
