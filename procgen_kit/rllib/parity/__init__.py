"""Hold a torch model and a TensorFlow model to each other. Import it with TensorFlow in use."""
