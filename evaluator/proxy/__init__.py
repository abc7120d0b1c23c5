"""Games in a server process, which is the referee, and the agent's client."""
