"""The tuning log, in SQL. It holds facts, never code or pickles."""
