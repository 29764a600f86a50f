"""All use of TVM's compiler, and the cache of what it made."""
