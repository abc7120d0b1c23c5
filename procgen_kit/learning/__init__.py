"""The maths of learning, and how a network is run. Nothing here knows of Ray."""
