"""The facades that users hold: catalog, table and transaction, and views of them for people."""
