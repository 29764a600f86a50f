"""The search: an Optuna study over a space of configs, guided by the cost model."""
