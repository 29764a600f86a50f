"""The cost model, which ranks a workload's configs without measuring them. docs/prediction.md describes it."""
