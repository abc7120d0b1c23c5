"""Other trainers, each a program that trains the same network by the same recipe."""
