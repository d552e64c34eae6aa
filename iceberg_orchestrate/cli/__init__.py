"""The command `iceberg-orchestrate`. See docs/cli.md.

So that --help is quick, the modules of this folder import Arrow, rich and the core only inside their functions.
Those that cannot, `output` and `page`, are themselves imported late.
"""
