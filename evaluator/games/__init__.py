"""The one interface to Procgen's games, and OpenAI's engine behind it."""
