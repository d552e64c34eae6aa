"""Catalog backends: they keep the pointer to each table's current metadata, and swap it atomically."""
