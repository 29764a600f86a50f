"""Tuning jobs: many workloads, on this machine or on a cluster. docs/jobs.md describes them."""
