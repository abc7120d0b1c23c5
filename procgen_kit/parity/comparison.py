"""Compare the torch and TensorFlow policies that RLlib's PPO would train, layer by layer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import tensorflow as tf
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import nn

from evaluator.documents.errors import Failure, InputError
from evaluator.games.engine import LocalSource
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.learning.losses import log_probability
from procgen_kit.learning.seeds import Stream, seed_all, seed_sequence
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.rllib.config import build_policy, tensor_batch
from procgen_kit.sampling.make_env import EnvFactory, make_env

Array = NDArray[np.float32]

TOLERANCE = 1e-4
_STEPS_TOLERANCE = 1e-3  # An update is far smaller than its weight, so rounding matters more.
_SIGNIFICANCE = 1e-6  # Per tensor, the chance of wrongly reporting different initialisations.
_PARTS = ("weights", "initializer"), ("biases", "bias")  # Each tensor, and its model option.
_FRAMES = 16
_FRAME_SETS = 4
_STEPS_BETWEEN_SETS = 8
_ADAM_STEPS = 3


@dataclass(frozen=True)
class LayerPair:
    name: str  # The layer's name in the torch model.
    torch: Any
    tf: Any

    @property
    def weights(self) -> list[tuple[Any, Any]]:
        """The (torch, TensorFlow) pair of kernels, followed by the pair of biases, if any."""
        return list(zip(self.torch.parameters(), self.tf.trainable_weights, strict=True))


def to_torch_layout(kernel: Any) -> Array:
    """Transpose a [height, width, in, out], [in, out] or [out] array to torch's layout."""
    array = np.array(kernel)
    return array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T


def to_tf_layout(weight: Any) -> Array:
    array: Array = weight.detach().numpy()
    return array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T


def torch_inputs(model: nn.Module, run: Callable[[], Any]) -> dict[Any, Array]:
    """Return the input of each convolution and dense layer during `run`, in call order."""
    seen: dict[Any, Array] = {}

    def record(layer: nn.Module, inputs: Any) -> None:
        seen[layer] = inputs[0].detach().numpy().copy()

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                stack.enter_context(layer.register_forward_pre_hook(record))
        run()
    return seen


def tensorflow_inputs(run: Callable[[], Any]) -> dict[Any, Array]:
    seen: dict[Any, Array] = {}

    def recording(call: Any) -> Any:
        def wrapper(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            array = inputs.numpy()
            seen[layer] = array.transpose(0, 3, 1, 2) if array.ndim == 4 else array
            return call(layer, inputs, *args, **kwargs)

        return wrapper

    with ExitStack() as stack:
        for layer_class in (tf.keras.layers.Conv2D, tf.keras.layers.Dense):
            stack.enter_context(
                mock.patch.object(layer_class, "__call__", recording(layer_class.__call__))
            )
        run()
    return seen


def pair_layers(model: nn.Module, in_torch: list[Any], in_tensorflow: list[Any]) -> list[LayerPair]:
    """Pair each torch layer with the first unpaired TensorFlow layer of the same weight shapes."""
    names = {layer: name.removeprefix("network.") for name, layer in model.named_modules()}
    pairs = []
    left = list(in_tensorflow)
    for layer in in_torch:
        shapes = [tuple(weight.shape) for weight in layer.parameters()]
        alike = [
            o for o in left if [to_torch_layout(w).shape for w in o.trainable_weights] == shapes
        ]
        if not alike:
            raise Failure(f"The TensorFlow model has no layer to match {names[layer]}: {shapes}.")
        left.remove(alike[0])
        pairs.append(LayerPair(names[layer], layer, alike[0]))
    if left:
        raise Failure(f"The torch model has no layer to match TensorFlow's {left[0].name}.")
    return pairs


class Finding(NamedTuple):
    check: str
    detail: str
    differs: bool


class ParityCheck:
    def __init__(self, in_torch: Experiment, in_tf: Experiment, registry: PluginRegistry) -> None:
        seed = in_torch.config.seed or 0
        seed_all(seed_sequence(seed, Stream.LEARNING))
        with closing(LocalSource(seed_sequence(seed, Stream.LEVELS))) as source:
            factory, config = EnvFactory.of(in_torch, registry), in_torch.config.env_config
            env = make_env(factory, config, source, _FRAMES, rollout=True)
            env.reset()
            self._frame_sets = []
            for _ in range(_FRAME_SETS):
                for _ in range(_STEPS_BETWEEN_SETS):
                    frames = env.step(np.random.randint(int(env.action_space.n), size=_FRAMES))[0]
                self._frame_sets.append(deepcopy(frames))
        self._torch = build_policy(in_torch, registry, env, gpus=0)
        if self._torch.is_recurrent():
            raise InputError("parity supports only feed-forward models. Remove the recurrence.")
        self._tf = build_policy(in_tf, registry, env, gpus=0)
        self._pairs = pair_layers(self._torch.model, *map(list, self._layer_inputs()))

    def findings(self) -> Iterator[Finding]:
        yield self._initialisation()
        self._copy_weights_to_tf()
        yield self._outputs()
        yield from self._loss_and_gradients()
        yield self._adam()

    def _loss_and_gradients(self) -> tuple[Finding, Finding]:
        """Compare the loss and gradients on each set of frames, until the gradients agree.

        Rounding can flip a ReLU or a max pool's choice, which can push a gradient's error past
        `TOLERANCE`. A flip affects some sets of frames, while a real mismatch affects all of them.
        """
        for frames in self._frame_sets:
            batch = self._batch(frames)
            _, in_torch = self._torch.compute_gradients(tensor_batch(self._torch, batch))
            gradients, in_tf = self._tf.compute_gradients(tensor_batch(self._tf, batch))
            losses = [np.array(each["learner_stats"]["total_loss"]) for each in (in_torch, in_tf)]
            loss, gradient = _compare("loss", [("total_loss", *losses)]), self._gradients(gradients)
            if loss.differs or not gradient.differs:
                break
        return loss, gradient

    def _initialisation(self) -> Finding:
        for pair in self._pairs:
            for (part, option), (weight, tf_weight) in zip(_PARTS, pair.weights, strict=False):
                a, b = weight.detach().numpy().ravel(), tf_weight.numpy().ravel()
                if not _same_distribution(a, b):
                    sizes = (f"std {x.std():.3g} and maximum {abs(x).max():.3g}" for x in (a, b))
                    detail = "{} in torch, but {} in TensorFlow".format(*sizes)
                    detail = f"first at {pair.name}: its {part} have {detail}. See `{option}`."
                    return Finding("initialisation", detail, True)
        return Finding("initialisation", f"{len(self._pairs)} layers match", False)

    @torch.no_grad()
    def _copy_weights_to_tf(self) -> None:
        for weight, tf_weight in (each for pair in self._pairs for each in pair.weights):
            if not weight.any():  # With zero biases, rounding would flip ReLUs on black pixels.
                weight.normal_(std=0.01)
            tf_weight.assign(to_tf_layout(weight))

    def _layer_inputs(self) -> tuple[dict[Any, Array], dict[Any, Array]]:
        frames = self._frame_sets[0]
        self._torch.model.eval()
        in_torch = torch_inputs(self._torch.model, lambda: _run_model(self._torch, frames))
        return in_torch, tensorflow_inputs(lambda: _run_model(self._tf, frames))

    def _outputs(self) -> Finding:
        in_torch, in_tf = self._layer_inputs()
        arrays = [(f"the input of {p.name}", in_torch[p.torch], in_tf[p.tf]) for p in self._pairs]
        for name, method in (("the logits", "last_output"), ("the values", "value_function")):
            a, b = (getattr(policy.model, method)() for policy in (self._torch, self._tf))
            arrays.append((name, a.detach().numpy(), b.numpy()))
        finding = _compare("outputs", arrays)
        for _, a, b in (each for each in arrays if _relative_error(*each[1:]) > TOLERANCE):
            if a.ndim == 2 and _relative_error(np.sort(a), np.sort(b)) <= TOLERANCE:
                hint = " The values match, but their order differs. See `flatten`."
            else:
                hint = " If the previous layer has a stride of 2, see `padding`."
            return finding._replace(detail=finding.detail + hint)
        return finding

    def _batch(self, frames: Any) -> dict[str, Any]:
        """Build a batch with perturbed old logits and values, so that both PPO clips apply."""
        self._torch.model.eval()
        _run_model(self._torch, frames)
        logits = self._torch.model.last_output().detach()
        logits = logits + 0.2 * torch.randn_like(logits)
        values = self._torch.model.value_function().detach()
        actions = torch.randint(logits.shape[1], (_FRAMES,))
        columns = {
            "actions": actions,
            "prev_actions": torch.zeros_like(actions),
            "action_dist_inputs": logits,
            "action_logp": log_probability(logits, actions),
            "vf_preds": values + 0.2 * torch.randn(_FRAMES),
            "value_targets": values + torch.randn(_FRAMES),
            "advantages": torch.randn(_FRAMES),
        }
        for policy in (self._torch, self._tf):
            policy.now = 0
            policy.apply_schedules()
        return {name: column.numpy() for name, column in columns.items()} | {"obs": frames}

    def _gradients(self, gradients: list[Any]) -> Finding:
        variables = self._tf.model.trainable_variables()
        tf_grads = {
            variable.ref(): each for variable, each in zip(variables, gradients, strict=True)
        }
        arrays = [
            (pair.name, weight.grad.numpy(), to_torch_layout(tf_grads[variable.ref()]))
            for pair in self._pairs
            for weight, variable in pair.weights
        ]
        return _compare("clipped gradients", arrays)

    def _adam(self) -> Finding:
        """Compare Adam's updates, using torch's gradients in both to isolate the optimisers."""
        named = [(pair.name, *each) for pair in self._pairs for each in pair.weights]
        before = [weight.detach().numpy().copy() for _, weight, _ in named]
        for _ in range(_ADAM_STEPS):
            gradients = [(to_tf_layout(weight.grad), tf_weight) for _, weight, tf_weight in named]
            self._tf._optimizer.apply_gradients(gradients)
            self._torch._optimizers[0].step()
        arrays = [
            (name, weight.detach().numpy() - start, to_torch_layout(tf_weight) - start)
            for (name, weight, tf_weight), start in zip(named, before, strict=True)
        ]
        finding = _compare(f"{_ADAM_STEPS} steps of Adam", arrays, _STEPS_TOLERANCE)
        hint = " See `adam_epsilon` and `adam_epsilon_style`." if finding.differs else ""
        return finding._replace(detail=finding.detail + hint)


def _run_model(policy: Any, frames: Any) -> None:
    columns = {"obs": frames, "prev_actions": np.zeros(_FRAMES, np.int64)}
    policy.model(tensor_batch(policy, columns))


def _same_distribution(a: Array, b: Array) -> bool:
    if a.any() != b.any():
        return False
    return a.size < 2 or stats.ks_2samp(a, b, method="asymp").pvalue > _SIGNIFICANCE


def _relative_error(a: Array, b: Array) -> float:
    if a.shape != b.shape:
        return np.inf
    error = np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30)
    return float(np.nan_to_num(error, nan=np.inf))


def _compare(check: str, arrays: Iterable[Any], tolerance: float = TOLERANCE) -> Finding:
    errors = [(name, _relative_error(a, b)) for name, a, b in arrays]
    for name, error in errors:
        if error > tolerance:
            return Finding(check, f"first at {name}, by {error:.1e}.", True)
    return Finding(check, f"within {max(error for _, error in errors):.1e}", False)
