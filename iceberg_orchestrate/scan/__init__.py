"""Reading: which files a filter needs, and their rows with deletes applied."""
