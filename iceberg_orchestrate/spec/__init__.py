"""The Iceberg format as pure values. Nothing here does I/O."""
