"""Check that the torch and TensorFlow versions of a model compute and learn the same."""
