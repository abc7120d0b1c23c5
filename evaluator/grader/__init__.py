"""A grader that anyone can host: git hooks, a queue, and a leaderboard."""
