"""The log of trials, in SQL. It holds facts, never code or pickles."""
