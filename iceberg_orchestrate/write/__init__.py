"""From data to a Change: converting it, laying it out in files, and finding the rows that it replaces."""
