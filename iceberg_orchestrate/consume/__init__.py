"""Following a table: consumers read what is new exactly once, and watchers say that something is."""
