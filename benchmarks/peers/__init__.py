"""Other PPO trainers ("peers"), each training the baseline's network with its hyperparameters."""
