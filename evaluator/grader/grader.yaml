# A grader's rules. docs/grader.md describes each key.
title: Procgen
round: 1                  # Raise it to start a new round, with a fresh leaderboard and quota.
per_day: 2                # Submissions of one team in any 24 hours.
per_round: 99
tracks: [sample-efficiency, generalization]   # Each submission is judged on each.

rules:                    # Any keys of an evaluation's rules, such as `steps: 1e6`.
  extends: full

# private_games:
#   night-run:
#     env_name: coinrun
#     use_backgrounds: false
#     private_range: {return_min: 0, return_blind: 5, return_max: 10}
#     weight: 4
