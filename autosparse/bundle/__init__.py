"""Bundles: candidates for a GPU machine that has no network and no TVM, and the runner that measures them."""
