"""An experiment file, read once into a typed object."""
