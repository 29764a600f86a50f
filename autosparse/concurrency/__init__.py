"""Small tools for code that runs on several threads."""
