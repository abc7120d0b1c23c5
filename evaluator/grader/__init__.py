"""A self-hosted competition grader: git hooks, a submission queue and a leaderboard."""
