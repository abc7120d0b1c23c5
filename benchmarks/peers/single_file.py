"""PPO as one loop in CleanRL's manner: float32 storage on the device, and whole minibatches."""

import itertools

import marks
import torch
from torch import nn
from torch.distributions import Categorical

from peers.games import Games
from peers.trunk import Trunk

r = marks.recipe()
length, envs = r.rollout_fragment_length, r.num_envs_per_env_runner
games = Games(r)
network = nn.Sequential(Trunk(r), nn.Linear(r.model.custom_model_config.hidden_size, 15 + 1))
network.to(r.device)
adam = torch.optim.Adam(network.parameters(), r.lr, eps=r.adam_epsilon)
frames = torch.zeros(length + 1, envs, 64, 64, 3, device=r.device)
actions, log_chances, values, rewards, ends, gains = torch.zeros(6, length + 1, envs).to(r.device)


def run(pictures: torch.Tensor) -> tuple[Categorical, torch.Tensor]:
    out = network(pictures.permute(0, 3, 1, 2) / 255)
    return Categorical(logits=out[:, :-1]), out[:, -1]


for batches in itertools.count(1):
    with torch.no_grad():
        for t in range(length + 1):
            frames[t] = torch.as_tensor(games.frames)
            policy, values[t] = run(frames[t])
            if t < length:
                actions[t] = chosen = policy.sample()
                log_chances[t] = policy.log_prob(chosen)
                _, reward, end = games.step(chosen.cpu().numpy())
                rewards[t], ends[t] = torch.as_tensor(reward), torch.as_tensor(end)
    for t in reversed(range(length)):
        future = values[t + 1] + getattr(r, "lambda") * gains[t + 1]
        gains[t] = rewards[t] + r.gamma * (1 - ends[t]) * future - values[t]

    for _ in range(r.num_epochs):
        for index in torch.randperm(length * envs, device=r.device).split(r.minibatch_size):
            picture, action, old_log_chance, old_value, gain = (
                each.flatten(0, 1)[index] for each in (frames, actions, log_chances, values, gains)
            )
            policy, value = run(picture)
            target, gain = gain + old_value, (gain - gain.mean()) / (gain.std() + 1e-8)
            ratio = (policy.log_prob(action) - old_log_chance).exp()
            held = ratio.clamp(1 - r.clip_param, 1 + r.clip_param)
            near = old_value + (value - old_value).clamp(-r.vf_clip_param, r.vf_clip_param)
            errors = torch.max((value - target) ** 2, (near - target) ** 2) / 2
            losses = r.vf_loss_coeff * errors - torch.min(ratio * gain, held * gain)
            adam.zero_grad()
            (losses - r.entropy_coeff * policy.entropy()).mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), r.grad_clip)
            adam.step()
    losses.mean().item()  # Waits for a GPU.
    marks.mark(batches * length * envs)
