"""The format of an env's saved state. The engine aborts the process on any other bytes."""

import hashlib
import struct
from typing import NamedTuple

from evaluator.documents.errors import InputError
from evaluator.games.settings import GameSettings

_MAGIC = b"procgen-kit state 1\n"
_FIELDS = struct.Struct("<i?")
_DIGEST_BYTES = 16
# The settings that a state must share with the env that loads it. They are part of the format.
_MATCHING_KEYS = (
    *("env_name", "distribution_mode", "center_agent", "paint_vel_info"),
    *("use_backgrounds", "use_monochrome_assets", "restrict_themes"),
    # The engine's state includes the range from which later episodes' levels are drawn.
    *("num_levels", "start_level", "use_sequential_levels"),
)


class SavedState(NamedTuple):
    engine_state: bytes
    chosen_level: int | None
    awaits_reset: bool

    def encode(self, settings: GameSettings) -> bytes:
        level = -1 if self.chosen_level is None else self.chosen_level
        body = _FIELDS.pack(level, self.awaits_reset) + self.engine_state
        return _MAGIC + _digest(settings, body) + body

    @classmethod
    def decode(cls, data: object, settings: GameSettings) -> "SavedState":
        if isinstance(data, bytes) and data.startswith(_MAGIC):
            digest, body = data[len(_MAGIC) :][:_DIGEST_BYTES], data[len(_MAGIC) + _DIGEST_BYTES :]
            if digest == _digest(settings, body):
                level, awaits_reset = _FIELDS.unpack_from(body)
                return cls(body[_FIELDS.size :], None if level < 0 else level, awaits_reset)
        raise InputError(
            f"this is not a state of {settings.env_name} with these settings, or it is damaged. "
            "Pass what get_state() returned, from an env that was made with the same settings."
        )


def _digest(settings: GameSettings, body: bytes) -> bytes:
    described = " ".join(str(getattr(settings, key)) for key in _MATCHING_KEYS)
    return hashlib.sha256(described.encode() + body).digest()[:_DIGEST_BYTES]
