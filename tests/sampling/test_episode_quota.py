"""Which episodes of parallel envs count towards a rollout."""

import heapq

import numpy as np

from procgen_kit.sampling.episode_quota import EpisodeQuota


def play(episodes, envs, rng):
    """Return the lengths that count, of episodes of 1 or 99 steps, and the time at the end."""
    quota = EpisodeQuota(episodes, envs)
    lengths = iter(rng.choice([1, 99], 10 * episodes))
    playing = sorted((n := next(lengths), slot, n) for slot in range(envs))
    counted = []
    while quota.playing.any():
        now, slot, length = heapq.heappop(playing)
        counted.append(length)
        quota.end_episode(slot)
        if quota.playing[slot]:
            heapq.heappush(playing, (now + (length := next(lengths)), slot, length))
    return counted, now


def test_long_episodes_count_as_often_as_short_ones_and_no_env_idles():
    rng = np.random.default_rng(0)
    rollouts = [play(24, 8, rng) for _ in range(500)]
    assert all(len(counted) == 24 and end <= sum(counted) / 8 + 99 for counted, end in rollouts)
    assert abs(np.mean([counted for counted, _ in rollouts]) - 50) < 1.5
