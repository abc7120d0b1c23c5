"""The maths of learning, and the code that runs a network. This package never imports Ray."""
