"""Choose between torch and TensorFlow, which must happen before any plugin is imported."""

from typing import Any, get_args

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError, suggestion
from evaluator.documents.settings import fold_case
from procgen_kit.experiment.settings import ModelConfig
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.libraries import use_tensorflow

_SPELLINGS = {
    **dict.fromkeys(["torch", "pytorch"], "torch"),
    **dict.fromkeys(["tf2", "tf", "tfe", "tensorflow"], "tf2"),
}


def framework_of(document: Document, registry: PluginRegistry) -> str:
    """Return `config.framework`, or infer it from the model's source without importing it."""
    given = document.section("config", "framework")
    if given.data is None:
        model = document.section("config", "model").read_as(ModelConfig).custom_model
        return "tf2" if registry.needs_tensorflow(model) else "torch"
    if fold_case(given.data) not in _SPELLINGS:
        choices = suggestion(given.data, ["torch", "tf2"])
        raise InputError(f"{given.origin}: no framework named {given.data!r}. {choices}")
    return _SPELLINGS[fold_case(given.data)]


def with_framework(document: Document, registry: PluginRegistry) -> Document:
    """Return `document` with `config.framework` filled in, and enable TensorFlow if needed."""
    framework = framework_of(document, registry)
    keys = ("config", "model", "custom_model")
    model = document.section(*keys)
    if framework == "tf2":
        use_tensorflow(registry.submission)
        document = document.replacing(keys, model.data or "impala_cnn_tf")
    elif model.data and registry.needs_tensorflow(str(model.data)):
        raise _mismatch(document, framework)
    return document.replacing(("config", "framework"), framework)


def check_framework(document: Document, model: Any, algorithm: Any) -> None:
    framework = document.section("config", "framework").data
    bases = {each.__name__ for each in getattr(model, "__mro__", ())}
    if ("TorchModelV2" if framework == "tf2" else "TFModelV2") in bases:
        raise _mismatch(document, framework)
    if framework not in get_args(algorithm.Settings.model_fields["framework"].annotation):
        raise InputError(
            f"{document.where('run')}: {document.section('run').data} is for torch models only. "
            "For TensorFlow, use run: PPO, IMPALA, APPO or DQN."
        )


def check_model_class(document: Document, model: Any) -> None:
    name = document.section("config", "model", "custom_model")
    if "ModelV2" not in {each.__name__ for each in getattr(model, "__mro__", ())}:
        raise InputError(
            f"{name.origin}: what is registered as {name.data!r} is not an RLlib model class. "
            "Register a subclass of ActorCritic whose build() returns it (docs/models.md)."
        )
    if model.forward.__qualname__ == "ModelV2.forward":
        raise InputError(
            f"{name.origin}: the model {name.data!r} has no forward method. Add forward(self, "
            f"input_dict, state, seq_lens) to the class {model.__name__} in {model.__module__}."
        )


def _mismatch(document: Document, framework: str) -> InputError:
    model = document.section("config", "model", "custom_model")
    return InputError(
        f"{model.origin}: the model {model.data!r} is not written for the framework {framework}. "
        "Change the model or the framework, or omit `framework` to have it inferred from the model."
    )
