"""Apply augmentations to observations of any dtype and layout, and to the actions that go along."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from evaluator.documents.errors import Failure
from procgen_kit.learning.columns import Columns, select_rows
from procgen_kit.learning.seeds import generator_states, load_generator_states

Augmentation = Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]
"""Maps float images [B, C, H, W] with values in 0..1 to images of the same shape.

It may also return an action map [B, K]: the action that each of the first K actions becomes.
"""

ACTION_COLUMNS = ("actions", "prev_actions", "action_dist_inputs")
_ROWS_TRIED = 32


class Augmenter:
    def __init__(
        self,
        augmentations: Sequence[Augmentation],
        space: gymnasium.Space[Any],
        num_actions: int,
        idle_action: int | None = None,
        recurrent: bool = False,
    ) -> None:
        self._augmentations, self._space = augmentations, space
        self._num_actions, self._idle_action, self._recurrent = num_actions, idle_action, recurrent
        self._maps_checked: set[Augmentation] = set()
        self._changed: tuple[str, ...] | None = None

    def __call__(self, observations: Any) -> Any:
        """Return `observations` with each image augmented, in its original dtype and range."""
        maps: list[Tensor] = []
        augmented = self._augment(observations, self._space, maps)
        if maps:
            raise Failure(
                "an augmentation changes the actions too, so pass all the columns to the "
                "augmenter's steps(), not the observations alone."
            )
        return augmented

    def steps(self, steps: Columns) -> Columns:
        """Return `steps` with augmented observations, and with actions and logits that match."""
        maps: list[Tensor] = []
        steps = steps | {"obs": self._augment(steps["obs"], self._space, maps)}
        if not maps:
            return steps
        if "next" in steps:
            raise Failure("an augmentation that changes actions cannot be applied to transitions.")
        action_map = maps[0]
        for later in maps[1:]:
            action_map = later.gather(1, action_map)
        actions, previous = (
            action_map.gather(1, steps[x][:, None])[:, 0] for x in ACTION_COLUMNS[:2]
        )
        logits = steps["action_dist_inputs"]
        return steps | {
            "action_map": action_map,
            "actions": actions,
            "prev_actions": previous.masked_fill(steps["episode_starts"], 0),
            "action_dist_inputs": logits.scatter(1, action_map, logits),
        }

    @staticmethod
    def in_original_order(logits: Tensor, augmented: Columns) -> Tensor:
        """Reorder the logits of `augmented` steps, so that they are by the original actions."""
        return logits.gather(1, augmented["action_map"]) if "action_map" in augmented else logits

    def changed_columns(self, steps: Columns) -> tuple[str, ...]:
        """Return the columns, other than `obs`, that `steps` changes. It is found out once."""
        if self._changed is None:
            maps: list[Tensor] = []
            generators = generator_states()
            self._augment(select_rows(steps["obs"], slice(_ROWS_TRIED)), self._space, maps)
            load_generator_states(generators)
            self._changed = ACTION_COLUMNS if maps else ()
        return self._changed

    @torch.no_grad()
    def _augment(self, observations: Any, space: gymnasium.Space[Any], maps: list[Tensor]) -> Any:
        """Also append each action map to `maps`."""
        if not self._augmentations:
            return observations
        if isinstance(space, gymnasium.spaces.Dict):
            return {key: self._augment(observations[key], s, maps) for key, s in space.items()}
        if not (isinstance(space, gymnasium.spaces.Box) and len(space.shape) >= 3):
            return observations
        low, high = float(space.low.min()), float(space.high.max())
        bounded = np.isfinite([low, high]).all()
        low, high = (low, high) if bounded else (0, 1)

        moved = observations.movedim((-3, -2), (1, 2))  # Stacked frames become extra channels.
        images = (moved.flatten(3).permute(0, 3, 1, 2).float() - low) / (high - low)
        for augmentation in self._augmentations:
            shape, returned = images.shape, augmentation(images)
            if isinstance(returned, tuple):
                returned, action_map = returned
                maps.append(self._whole_map(action_map, len(images), augmentation))
            if getattr(returned, "shape", None) != shape:
                raise Failure(
                    f"{_name(augmentation)} should return a tensor shaped {tuple(shape)}."
                )
            images = returned
        images = (images.clamp(0, 1) if bounded else images) * (high - low) + low
        if not observations.is_floating_point():
            images = images.round()
        result = images.to(observations.dtype).permute(0, 2, 3, 1).reshape(moved.shape)
        return result.movedim((1, 2), (-3, -2)).contiguous()

    def _whole_map(self, action_map: Tensor, rows: int, augmentation: Augmentation) -> Tensor:
        """Extend a map of the first K actions to all of them."""
        if augmentation not in self._maps_checked:  # The check waits for a GPU, so it is done once.
            if problem := self._problem_with(action_map, rows):
                raise Failure(f"{_name(augmentation)} changes actions, but {problem}")
            self._maps_checked.add(augmentation)
        others = torch.arange(action_map.shape[1], self._num_actions, device=action_map.device)
        return torch.cat([action_map, others.expand(rows, -1)], dim=1)

    def _problem_with(self, action_map: Tensor, rows: int) -> str | None:
        if self._recurrent:
            return "a recurrent model's state would not match them. Remove it, or the recurrence."
        if isinstance(self._space, gymnasium.spaces.Dict) and len(self._space) > 1:
            return "it sees only one part of a Dict observation. Join the parts into one image."
        action_map = action_map.cpu()
        if action_map.dim() != 2 or len(action_map) != rows or action_map.dtype != torch.int64:
            return f"its map should be int64, shaped [{rows}, actions]."
        count, idle = action_map.shape[1], self._idle_action
        if (action_map.sort().values != torch.arange(count)).any():
            return f"each row of its map should be a permutation of 0 to {count - 1}."
        moves_idle = idle is not None and idle < count and (action_map[:, idle] != idle).any()
        if count > self._num_actions or moves_idle:
            return "a wrapper has renumbered them. Write a copy of it for your actions."
        return None


def _name(augmentation: Augmentation) -> str:
    return (
        f"the augmentation {getattr(getattr(augmentation, 'func', augmentation), '__name__', '')}"
    )
