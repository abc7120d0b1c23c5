"""The comparisons, made on the two policies that RLlib's PPO would train."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from ray.rllib.policy.sample_batch import SampleBatch
from scipy import stats

from evaluator.documents.errors import InputError
from evaluator.games.engine import LocalSource
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.learning.losses import log_probability
from procgen_kit.learning.seeds import Stream, seed_all, seed_sequence
from procgen_kit.parity import layers
from procgen_kit.parity.layers import Array, as_in_tensorflow, as_in_torch
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.rllib.config import build_policy
from procgen_kit.sampling.make_env import EnvFactory, make_env

TOLERANCE = 1e-4
_STEPS_TOLERANCE = 1e-3  # A step is so much smaller than its weight that rounding looms larger.
_CHANCE = 1e-6  # That two draws from one distribution are taken for different ones.
_PARTS = ("weights", "initializer"), ("biases", "bias")  # Of a layer, and the option for each.
_FRAMES, _ADAM_STEPS = 16, 3


class Finding(NamedTuple):
    check: str
    detail: str
    differs: bool


class Comparison:
    def __init__(self, in_torch: Experiment, in_tf: Experiment, registry: PluginRegistry) -> None:
        seed = in_torch.config.seed or 0
        seed_all(seed_sequence(seed, Stream.LEARNING))
        with closing(LocalSource(seed_sequence(seed, Stream.LEVELS))) as source:
            plan, config = EnvFactory.of(in_torch, registry), in_torch.config.env_config
            env = make_env(plan, config, source, _FRAMES, rollout=True)
            env.reset()
            for _ in range(8):
                self._obs = env.step(np.random.randint(int(env.action_space.n), size=_FRAMES))[0]
        self._torch = build_policy(in_torch, registry, env, gpus=0)
        if self._torch.is_recurrent():
            raise InputError("parity is for feed-forward models. Leave the memory out.")
        self._tf = build_policy(in_tf, registry, env, gpus=0)
        self._pairs = layers.paired(self._torch.model, *map(list, self._layers_inputs()))

    def findings(self) -> Iterator[Finding]:
        yield self._initialisation()
        self._share_weights()
        yield self._outputs()
        batch = self._batch()
        _, in_torch = self._torch.compute_gradients(SampleBatch(batch))
        gradients, in_tf = self._tf.compute_gradients(SampleBatch(batch))
        losses = [np.array(each["learner_stats"]["total_loss"]) for each in (in_torch, in_tf)]
        yield _compared("loss", [("total_loss", *losses)])
        yield self._gradients(gradients)
        yield self._adam()

    def _initialisation(self) -> Finding:
        for pair in self._pairs:
            for (part, option), (ours, theirs) in zip(_PARTS, pair.weights, strict=False):
                a, b = ours.detach().numpy().ravel(), theirs.numpy().ravel()
                if not _drawn_alike(a, b):
                    sizes = (f"{x.std():.3g} and at most {abs(x).max():.3g}" for x in (a, b))
                    detail = "a deviation of {} in torch, and {} in TensorFlow".format(*sizes)
                    detail = f"first at {pair.name}: its {part} have {detail}. See `{option}`."
                    return Finding("initialisation", detail, True)
        return Finding("initialisation", f"{len(self._pairs)} layers are drawn alike", False)

    @torch.no_grad()
    def _share_weights(self) -> None:
        for ours, theirs in (each for pair in self._pairs for each in pair.weights):
            if not ours.any():  # At zero, rounding would tip every black pixel's ReLU.
                ours.normal_(std=0.01)
            theirs.assign(as_in_tensorflow(ours))

    def _layers_inputs(self) -> tuple[dict[Any, Array], dict[Any, Array]]:
        def run(policy: Any) -> None:
            batch = SampleBatch(obs=self._obs, prev_actions=np.zeros(_FRAMES, np.int64))
            policy.model(policy._lazy_tensor_dict(batch))

        self._torch.model.eval()
        in_torch = layers.torch_inputs(self._torch.model, lambda: run(self._torch))
        return in_torch, layers.tensorflow_inputs(lambda: run(self._tf))

    def _outputs(self) -> Finding:
        ours, theirs = self._layers_inputs()
        found = [(f"the input of {p.name}", ours[p.torch], theirs[p.tf]) for p in self._pairs]
        for name, method in (("the logits", "last_output"), ("the values", "value_function")):
            a, b = (getattr(policy.model, method)() for policy in (self._torch, self._tf))
            found.append((name, a.detach().numpy(), b.numpy()))
        finding = _compared("outputs", found)
        for _, a, b in (each for each in found if _error(*each[1:]) > TOLERANCE):
            if a.ndim == 2 and _error(np.sort(a), np.sort(b)) <= TOLERANCE:
                hint = " They are the same numbers in another order. See `flatten`."
            else:
                hint = " If a stride of 2 comes just before, see `padding`."
            return finding._replace(detail=finding.detail + hint)
        return finding

    def _batch(self) -> dict[str, Any]:
        """From a policy and a critic a little way off, so that both clips take effect."""
        logits = self._torch.model.last_output().detach()
        logits, values = (
            logits + 0.2 * torch.randn_like(logits),
            self._torch.model.value_function().detach(),
        )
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
            policy.follow_schedules()
        return {name: column.numpy() for name, column in columns.items()} | {"obs": self._obs}

    def _gradients(self, gradients: list[Any]) -> Finding:
        variables = self._tf.model.trainable_variables()
        theirs = {variable.ref(): each for variable, each in zip(variables, gradients, strict=True)}
        found = [
            (pair.name, ours.grad.numpy(), as_in_torch(theirs[variable.ref()]))
            for pair in self._pairs
            for ours, variable in pair.weights
        ]
        return _compared("clipped gradients", found)

    def _adam(self) -> Finding:
        """Both are given torch's gradients, so that only the optimisers can differ."""
        named = [(pair.name, *each) for pair in self._pairs for each in pair.weights]
        before = [ours.detach().numpy().copy() for _, ours, _ in named]
        for _ in range(_ADAM_STEPS):
            self._tf._optimizer.apply_gradients(
                [(as_in_tensorflow(a.grad), b) for _, a, b in named]
            )
            self._torch._optimizers[0].step()
        found = [
            (name, ours.detach().numpy() - start, as_in_torch(theirs) - start)
            for (name, ours, theirs), start in zip(named, before, strict=True)
        ]
        finding = _compared(f"{_ADAM_STEPS} steps of Adam", found, _STEPS_TOLERANCE)
        hint = " See `adam_epsilon` and `adam_epsilon_style`." * finding.differs
        return finding._replace(detail=finding.detail + hint)


def _drawn_alike(a: Array, b: Array) -> bool:
    if a.any() != b.any():
        return False
    return a.size < 2 or stats.ks_2samp(a, b, method="asymp").pvalue > _CHANCE


def _error(a: Array, b: Array) -> float:
    if a.shape != b.shape:
        return np.inf
    error = np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30)
    return float(np.nan_to_num(error, nan=np.inf))


def _compared(
    check: str, found: Iterable[tuple[Any, ...]], tolerance: float = TOLERANCE
) -> Finding:
    errors = [(name, _error(a, b)) for name, a, b in found]
    for name, error in errors:
        if error > tolerance:
            return Finding(check, f"first at {name}, by {error:.1e}.", True)
    return Finding(check, f"within {max(error for _, error in errors):.1e}", False)
