"""One game's training and rollout; an evaluation of many; its folder."""
