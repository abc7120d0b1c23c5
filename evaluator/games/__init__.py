"""The common interface to Procgen games, and its implementation on OpenAI's engine."""
