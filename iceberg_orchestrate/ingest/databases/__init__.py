"""Reading a query's result from a database, in the database's own types."""
