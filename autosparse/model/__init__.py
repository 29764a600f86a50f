"""The cost model, which ranks a workload's configs without measuring them. See docs/prediction.md."""
