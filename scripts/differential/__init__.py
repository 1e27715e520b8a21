"""Compares manylane with PostgreSQL and DuckDB on generated statements."""
