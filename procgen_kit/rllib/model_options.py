"""Pass `custom_model_config` to a model's constructor, one option at a time.

RLlib passes all the options as keywords. If the constructor rejects one of them, or the algorithm
is DQN, RLlib passes none, and the model silently keeps its defaults.
"""

import functools
import re
from typing import Any

from procgen_kit.experiment.notes import reads_config
from procgen_kit.rllib.model import ActorCritic

_REJECTED = re.compile(r"__init__\(\) got an unexpected keyword argument '(.+?)'")


@functools.cache
def with_options(model: type, each_option: bool) -> type:
    """Return a subclass of `model` that receives every option that its constructor accepts.

    Without `each_option`, RLlib's rule applies, as it did when an old checkpoint's model was built.
    """

    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        *spaces_and_outputs, model_config, name = arguments
        options = model_config["custom_options"]
        arguments = (*spaces_and_outputs, model_config | {"custom_model_config": options}, name)
        if each_option and not issubclass(model, ActorCritic):  # It checks its own options.
            _construct(model, self, arguments, keywords | options, optional=options)
        else:
            model.__init__(self, *arguments, **keywords)  # type: ignore[misc]

    return type(model.__name__, (model,), {"__init__": __init__, "__module__": model.__module__})


def _construct(
    model: Any, instance: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], optional: Any
) -> None:
    """Leave out the rejected options. A signature would not show them if it has `**kwargs`."""
    unused = []
    while True:
        try:
            model.__init__(instance, *arguments, **keywords)
            break
        except TypeError as error:
            rejected = _REJECTED.search(str(error))
            if not rejected or rejected[1] not in keywords.keys() & optional:
                raise
            del keywords[rejected[1]]
            unused.append(rejected[1])
    instance.unused_options = [] if reads_config(model) else unused
