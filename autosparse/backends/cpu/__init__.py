"""The CPU back end: register tiles, cache panels and threads, compiled by LLVM."""
