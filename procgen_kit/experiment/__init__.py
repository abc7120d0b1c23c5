"""Read an experiment's YAML file and validate it into a typed `Experiment`."""
