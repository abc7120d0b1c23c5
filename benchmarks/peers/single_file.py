"""PPO as one loop in the style of CleanRL: float32 storage on the device, and whole minibatches."""

import itertools

import progress_log
import torch
from torch import nn
from torch.distributions import Categorical

from peers.games import Games
from peers.trunk import Trunk

recipe = progress_log.read_recipe()
length, envs = recipe.rollout_fragment_length, recipe.num_envs_per_env_runner
games = Games(recipe)
hidden_size = recipe.model.custom_model_config.hidden_size
network = nn.Sequential(Trunk(recipe), nn.Linear(hidden_size, 15 + 1)).to(recipe.device)
adam = torch.optim.Adam(network.parameters(), recipe.lr, eps=recipe.adam_epsilon)
frames = torch.zeros(length + 1, envs, 64, 64, 3, device=recipe.device)
storage = torch.zeros(6, length + 1, envs).to(recipe.device)
actions, log_probs, values, rewards, dones, advantages = storage


def run(images: torch.Tensor) -> tuple[Categorical, torch.Tensor]:
    out = network(images.permute(0, 3, 1, 2) / 255)
    return Categorical(logits=out[:, :-1]), out[:, -1]


for batches in itertools.count(1):
    with torch.no_grad():
        for t in range(length + 1):
            frames[t] = torch.as_tensor(games.frames)
            policy, values[t] = run(frames[t])
            if t < length:
                actions[t] = chosen = policy.sample()
                log_probs[t] = policy.log_prob(chosen)
                _, reward, done = games.step(chosen.cpu().numpy())
                rewards[t], dones[t] = torch.as_tensor(reward), torch.as_tensor(done)
    for t in reversed(range(length)):
        future = values[t + 1] + getattr(recipe, "lambda") * advantages[t + 1]
        advantages[t] = rewards[t] + recipe.gamma * (1 - dones[t]) * future - values[t]

    columns = [each.flatten(0, 1) for each in (frames, actions, log_probs, values, advantages)]
    size, vf_clip = recipe.minibatch_size, recipe.vf_clip_param
    for _ in range(recipe.num_epochs):
        for index in torch.randperm(length * envs, device=recipe.device).split(size):
            image, action, old_log_prob, old_value, advantage = (each[index] for each in columns)
            policy, value = run(image)
            target = advantage + old_value
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = (policy.log_prob(action) - old_log_prob).exp()
            clipped_ratio = ratio.clamp(1 - recipe.clip_param, 1 + recipe.clip_param)
            clipped_value = old_value + (value - old_value).clamp(-vf_clip, vf_clip)
            errors = torch.max((value - target) ** 2, (clipped_value - target) ** 2) / 2
            surrogate = torch.min(ratio * advantage, clipped_ratio * advantage)
            losses = recipe.vf_loss_coeff * errors - surrogate
            adam.zero_grad()
            (losses - recipe.entropy_coeff * policy.entropy()).mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), recipe.grad_clip)
            adam.step()
    losses.mean().item()  # Waits for a GPU.
    progress_log.log_steps(batches * length * envs)
