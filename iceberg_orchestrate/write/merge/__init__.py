"""Merge: match keys, decide each row, and write. Upserts, change feeds and history are presets of it."""
