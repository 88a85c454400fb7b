"""A hyperparameter search on Optuna: its space, its stored trials, its pruning and its limits."""
