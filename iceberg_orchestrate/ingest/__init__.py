"""Data from other systems, in the form that a write takes."""
