"""All use of TVM's compiler, and the cache of what it made."""

# Logged with each trial. Raise it when a config's speed changes enough to make old timings mislead.
GENERATOR_VERSION = 2
