"""The search: a space of configs, an Optuna study over it, and the model that guides the study."""
