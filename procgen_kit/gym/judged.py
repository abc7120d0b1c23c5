"""The envs that `procgen/<game>-v0` names under the judge: clients of its env server."""

from typing import Any

from gymnasium.vector import AutoresetMode

from evaluator.documents.errors import InputError
from evaluator.games.interface import RuleBroken
from evaluator.proxy import client
from procgen_kit.gym.options import autoreset_mode_of, game_settings


class ProcgenVectorEnv(client.VectorEnv):
    def __init__(
        self,
        num_envs: int,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str = "NextStep",
        num_threads: int = 0,  # The server chooses its own.
        **settings: Any,
    ) -> None:
        self.closed = True  # Gymnasium's `__del__` calls `close`, even if `__init__` raised.
        if autoreset_mode_of(autoreset_mode) is not AutoresetMode.SAME_STEP:
            raise InputError(
                "under the judge, every step is a step of the game, so an env cannot spend one on "
                "resetting. Pass autoreset_mode='SameStep'."
            )
        requested = game_settings(settings).model_dump(exclude_unset=True, exclude={"env_name"})
        super().__init__(num_envs, None, requested)
        self.render_mode = render_mode

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise RuleBroken(
                f"the judge chooses the levels, so reset() takes no {', '.join(options)}."
            )
        return super().reset(seed=seed)

    def render(self) -> Any:
        raise RuleBroken("the judge shows an agent only its 64 × 64 frames. Do not call render().")


class ProcgenGymEnv(client.Env):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        super().__init__(ProcgenVectorEnv(1, render_mode, AutoresetMode.SAME_STEP, 0, **settings))
        self.render_mode = render_mode

    def render(self) -> Any:
        return self._batch.render()

    def get_state(self) -> None:
        self._batch.get_state()

    def set_state(self, state: Any) -> None:
        self._batch.set_state(state)
