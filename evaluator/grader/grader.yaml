# The grader's settings. docs/grader.md describes each key.
title: Procgen
round: 1                  # Increase this to start a new round, with a new leaderboard and quota.
opens:                    # Such as 2027-01-10, or 2027-01-10 09:00 (in UTC). Blank: open now.
closes:                   # Such as 2027-01-31, which includes that day. Blank: never.
per_day: 2                # Maximum submissions per team in any 24 hours.
per_round: 99             # Maximum submissions per team in a round.
tracks: [sample-efficiency, generalization]   # Every submission is judged on all of these tracks.

rules:                    # Any evaluation rules (docs/evaluation.md), such as `steps: 1e6`.
  extends: full

# private_games:
#   night-run:
#     env_name: coinrun
#     use_backgrounds: false
#     private_range: {return_min: 0, return_blind: 5, return_max: 10}
#     weight: 4
