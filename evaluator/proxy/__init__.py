"""The env server, which runs the games and enforces the rules, and the agent's client."""
