"""The edit that fixes each of the errors that plugins from 2020 commonly raise."""

import re
import sys

_BATCH_COLUMNS = "new_obs|infos|action_logp|action_prob|prev_rewards|eps_id|advantages"
_ADVICE = {
    r"cannot import name '\w+' from 'models\.(impala_cnn_\w+)'": (
        r"This kit's models/\1.py is not 2020's. Save the 2020 file as models/\1_2020.py, delete "
        r"its register_custom_model line, and import from models.\1_2020."
    ),
    r"cannot import name '\w+' from 'ray\.rllib\.env\.atari_wrappers'": (
        "Only FrameStack is kept from that module. Copy the class from RLlib 0.8.6 into your file."
    ),
    r"No module named 'ray\.rllib\.[\w.]+'": (
        "RLlib no longer has it. Remove the import, or copy what you use from RLlib 0.8.6."
    ),
    r"view size is not compatible": "On that line, replace .view( with .reshape(.",
    r"^KeyError: 'dones'": "The batch has no column dones. Use terminateds.",
    rf"^KeyError: '({_BATCH_COLUMNS})'": (
        r"The batch has no column \1. docs/from-2020.md says what replaces it."
    ),
}


def porting_advice(message: str) -> str | None:
    """Return advice on the error whose text, starting with its type's name, is `message`."""
    for pattern, advice in _ADVICE.items():
        if found := re.search(pattern, message):
            return found.expand(advice)
    found = re.search(
        r"module 'tensorflow(?:\._api\.v2(\.\w+))?' has no attribute '(\w+)'", message
    )
    if found and "tensorflow" in sys.modules:
        owner, (package, name) = sys.modules["tensorflow"].compat.v1, found.groups("")
        if hasattr(getattr(owner, package[1:], None) if package else owner, name):
            return (
                f"It is a TensorFlow 1 name: write tf.compat.v1{package}.{name}, or import "
                "tensorflow.compat.v1 as tf."
            )
    return None
