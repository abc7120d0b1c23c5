"""Translate experiment files from the 2020 competition, which were written for RLlib 0.8.6.

Each old key is translated, reported as having no effect, or rejected if ignoring it would change
what is trained. If both an old key and its current equivalent are set, the current key wins.
"""

import math
from collections.abc import Collection
from typing import Any

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.settings import fold_case
from evaluator.limits.capacity import count_cpus
from evaluator.limits.gpu import list_gpus

_RENAMED = {
    "num_sgd_iter": "num_epochs",
    "sgd_minibatch_size": "minibatch_size",
    "sample_batch_size": "rollout_fragment_length",
    "evaluation_num_episodes": "evaluation_duration",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "buffer_size": "replay_capacity",
}
_LAYOUT = ("num_workers", "num_envs_per_worker", "num_gpus_per_worker", "timesteps_per_iteration")
_ONLY_IN_2020 = {*_RENAMED, *_LAYOUT, "use_pytorch"}
_NO_EFFECT_AT_TOP = (
    *("disable_evaluation_worker", "local_dir", "verbose", "queue_trials", "max_failures"),
    *("checkpoint_score_attr", "reuse_actors", "upload_dir"),
)
_NO_EFFECT = """
    broadcast_interval clip_actions collect_metrics_timeout compress_observations
    custom_resources_per_worker eager eager_tracing evaluation_config evaluation_num_workers
    ignore_worker_failures learner_queue_size learner_queue_timeout local_tf_session_args log_level
    log_sys_usage max_sample_requests_in_flight_per_worker memory memory_per_worker min_iter_time_s
    minibatch_buffer_size monitor no_eager_on_workers normalize_actions num_aggregation_workers
    num_cpus_for_driver num_cpus_per_worker num_data_loader_buffers object_store_memory
    object_store_memory_per_worker preprocessor_pref remote_env_batch_wait_ms
    remote_worker_envs replay_buffer_num_slots sample_async shuffle_buffer_size shuffle_sequences
    simple_optimizer soft_horizon synchronize_filters tf_session_args vf_share_layers
    worker_side_prioritization prioritized_replay_beta_annealing_timesteps
""".split()  # noqa: SIM905
# If the algorithm lacks one of these keys, it is ignored in a 2020 file and an error elsewhere.
_NO_EFFECT_IN_2020 = "decay momentum epsilon kl_coeff kl_target lambda optimizer".split()  # noqa: SIM905
# The only supported value of each of these keys, and the reason to give for rejecting any other.
_FIXED: dict[str, tuple[Any, str]] = {
    "horizon": (None, "Procgen cannot end an episode before the game does"),
    "no_done_at_end": (False, "the end of an episode is always treated as terminal"),
    "batch_mode": ("truncate_episodes", "envs step in lockstep, so batches truncate episodes"),
    "observation_filter": ("nofilter", "filters are now wrappers: see docs/wrappers.md"),
    "explore": (True, "training always explores; for a greedy rollout, use --greedy"),
    "use_critic": (True, "the kit's algorithms all have a critic"),
    "use_gae": (True, "GAE is always used; for Monte Carlo returns, set lambda: 1"),
    "vtrace": (True, "RLlib now always uses V-trace"),
    "opt_type": ("adam", "RLlib's algorithms use Adam here"),
    "replay_proportion": (0, "IMPALA and APPO have no replay buffer here"),
}
# The `epsilon_per_env` setting for each exploration type. None means that it is not epsilon-greedy.
_EXPLORATION = {"stochasticsampling": None, "epsilongreedy": False, "perworkerepsilongreedy": True}
# RLlib's built-in keys under `model`. Only a user's custom model can still read them.
_MODEL_KEYS = """
    conv_activation conv_filters dim fcnet_activation fcnet_hiddens framestack free_log_std
    grayscale lstm_cell_size lstm_use_prev_action_reward no_final_linear state_shape use_lstm
    vf_share_layers zero_mean
""".split()  # noqa: SIM905
_TORCH_IN_2020 = {
    "initializer": "torch",
    "bias": "random",
    "padding": "symmetric",
    "flatten": "channels_first",
    "zero_value_head": False,
}


def _defaults(workers: int, fragment: int, batch: int, **more: Any) -> dict[str, Any]:
    layout = {"num_workers": workers, "rollout_fragment_length": fragment}
    return layout | {"train_batch_size": batch} | more


_DEFAULTS = {
    "ppo": _defaults(2, 200, 4000),
    "impala": _defaults(2, 50, 500),
    "appo": _defaults(2, 50, 500),
    "dqn": _defaults(0, 4, 32, timesteps_per_iteration=1000),
    "apex": _defaults(32, 50, 512, timesteps_per_iteration=25_000, replay_capacity=2_000_000),
}


def is_from_2020(document: Document) -> bool:
    config, model = _keys(document, "config"), _keys(document, "config", "model")
    return bool(config & _ONLY_IN_2020 or model & {"custom_options", "custom_preprocessor"})


class Translation:
    """Translates in two stages: the keys that name the plugins first, then `translate_config`."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self._is_2020 = is_from_2020(document)
        self._translated: list[str] = []
        self._ignored: list[str] = []
        self._remarks = [f"{each} The last value is used, as in 2020." for each in document.repeats]
        self._translate_top_level()

    def translate_config(self, known: Collection[str], options: Collection[str] | None) -> None:
        """Translate `config`, given the algorithm's keys and the model's options (if declared)."""
        self._known = set(map(fold_case, known))
        old = _keys(self.document, "config") - self._known
        for key in sorted(old & _FIXED.keys()):
            self._check_fixed(key)
        for key in sorted(old & _RENAMED.keys()):
            self._move(("config", key), ("config", _RENAMED[key]))
        if "exploration_config" in old:
            self._translate_exploration()
        if "final_prioritized_replay_beta" in old:
            self._translate_beta()
        if self._is_2020 and self._value("config", "prioritized_replay_alpha") == 0:
            self._pop("config", "prioritized_replay_alpha")
            self._set(("config", "prioritized_replay"), False)
            self._translated.append("prioritized_replay_alpha: 0 → uniform replay")
        run = fold_case(self._value("run"))
        if old & set(_LAYOUT[:2]) or (self._is_2020 and run in _DEFAULTS):
            self._translate_layout(_DEFAULTS.get(run, {}))
        if isinstance(self._value("config", "optimizer"), dict):
            self._ignore("config", "optimizer")
        for key in old & {*_NO_EFFECT, *_LAYOUT, *(_NO_EFFECT_IN_2020 if self._is_2020 else ())}:
            self._ignore("config", key)
        self._translate_model(options)
        if self._is_2020:
            self._compare_network()

    def notice(self) -> list[str]:
        """Return a list with one note that describes the translation, or an empty list."""
        lines = [f"Translated: {', '.join(self._translated)}."] if self._translated else []
        lines += self._remarks
        lines += [f"No effect: {', '.join(sorted(self._ignored))}."] if self._ignored else []
        head = f"{self.document.origin}: this experiment uses 2020 keys (see docs/from-2020.md)."
        return ["\n  ".join([head, *lines])] if lines else []

    def _translate_top_level(self) -> None:
        for key in _NO_EFFECT_AT_TOP:
            self._ignore(key)
        if self._is_2020 and self._value("checkpoint_at_end") is False:
            self._ignore("checkpoint_at_end")
        model = ("config", "model")
        for keys in (("config", "callbacks"), (*model, "custom_action_dist")):
            if self._is_2020 and not self._value(*keys):
                self._ignore(*keys)
        if self._value(*model, "custom_model") is None:  # In 2020, null meant no custom model.
            self._pop(*model, "custom_model")
        self._names_model = self._value(*model, "custom_model") is not None
        if self._value("num_samples") == 1:
            self._ignore("num_samples")
        self._move((*model, "custom_options"), (*model, "custom_model_config"))
        if name := self._pop(*model, "custom_preprocessor"):
            self._remarks.append(
                f"custom_preprocessor {name!r} is not run: preprocessors are now wrappers. "
                "List one under config.wrappers (see docs/wrappers.md)."
            )
        for key in sorted(_keys(self.document, *model) & set(_MODEL_KEYS)):
            place = self.document.where(*model, key)
            self._set((*model, "rllib_options", key), self._pop(*model, key), place)
        place = self.document.where("config", "use_pytorch")
        if (torch := self._pop("config", "use_pytorch")) is not None:
            # `use_pytorch` defaulted to false, so it only counts if a custom model is named.
            if self._value("config", "framework") or not self._value(*model, "custom_model"):
                self._ignored.append("use_pytorch")
            else:
                self._set(("config", "framework"), "torch" if _as_literal(torch) else "tf2", place)
                self._translated.append("use_pytorch → framework")

    def _check_fixed(self, key: str) -> None:
        allowed, why = _FIXED[key]
        if _as_literal(value := self._value("config", key)) != allowed:
            raise InputError(
                f"{self.document.where('config', key)}: {key} is {value!r}, but {why}. Remove it."
            )
        self._ignore("config", key)

    def _translate_exploration(self) -> None:
        keys = ("config", "exploration_config")
        kind = self._value(*keys, "type")
        per_env = _EXPLORATION.get(fold_case(kind))
        uses_epsilon = "final_epsilon" in self._known
        if kind and (fold_case(kind) not in _EXPLORATION or (per_env is None) == uses_epsilon):
            raise InputError(
                f"{self.document.where(*keys, 'type')}: this algorithm cannot explore with {kind}. "
                "Remove it. For an exploration bonus, see the curiosity wrapper in docs/toolbox.md."
            )
        if per_env is not None:
            self._set_default(("config", "epsilon_per_env"), per_env, self.document.where(*keys))
        for key in sorted(_keys(self.document, *keys) & self._known):
            self._move((*keys, key), ("config", key))
        self._ignored += [f"exploration_config.{k}" for k in _keys(self.document, *keys) - {"type"}]
        self._pop(*keys)

    def _translate_beta(self) -> None:
        place = self.document.where("config", "final_prioritized_replay_beta")
        first = self._pop("config", "prioritized_replay_beta")
        last = self._pop("config", "final_prioritized_replay_beta")
        steps = self._pop("config", "prioritized_replay_beta_annealing_timesteps") or 20_000
        points = [[0, 0.4 if first is None else first], [steps, last]]
        self._set_default(("config", "prioritized_replay_beta_schedule"), points, place)
        self._translated.append("beta annealing → prioritized_replay_beta_schedule")

    def _translate_layout(self, defaults: dict[str, Any]) -> None:
        """Map 2020's workers to env runners, keeping the env count, fragment and batch sizes."""
        if isinstance(gpus := self._value("config", "num_gpus"), int | float) and gpus > 1:
            self._set(("config", "num_gpus"), 1)
            self._remarks.append(f"num_gpus is 1, not {gpus:g}: only one process trains.")
        replays = "replay_capacity" in self._known
        if self._value("config", "num_envs_per_env_runner") is not None:
            if not replays:
                self._ignore("config", "train_batch_size")
            return
        defaults = {"num_envs_per_worker": 1, "rollout_fragment_length": 256} | defaults
        if capacity := defaults.get("replay_capacity"):
            self._set_default(("config", "replay_capacity"), capacity)
        workers = self._number("num_workers", defaults.get("num_workers", 0))
        per_worker = self._number("num_envs_per_worker", defaults["num_envs_per_worker"])
        fragment = self._number("rollout_fragment_length", defaults["rollout_fragment_length"])
        batch = self._number("train_batch_size", defaults.get("train_batch_size", 0))
        key = "timesteps_per_iteration"
        min_steps = self._number(key, defaults.get(key, 0))
        if not (per_worker and fragment):
            key = "rollout_fragment_length" if per_worker else "num_envs_per_worker"
            raise InputError(f"{self.document.where('config', key)}: {key} should be 1 or more.")
        envs = max(1, workers) * per_worker
        runners = self._runner_count(workers, envs)
        new: dict[str, Any] = {"num_env_runners": runners, "rollout_fragment_length": fragment}
        new["num_envs_per_env_runner"] = envs // max(1, runners)

        # RLlib 0.8 sampled in rounds of one fragment per env, until the batch was large enough.
        rounds = max(1, math.ceil((min_steps if replays else batch) / (envs * fragment)))
        if "fragments_per_batch" in self._known:
            new["fragments_per_batch"] = rounds = self._number("fragments_per_batch", rounds)
        else:
            new["rollout_fragment_length"] *= rounds
        if replays:
            new["minibatch_size"] = batch
            if fold_case(self._value("run")) == "dqn":  # DQN made one update per round.
                new["training_intensity"] = batch / (envs * fragment)
        elif "vtrace_clip_rho_threshold" in self._known:  # IMPALA batched whole workers' samples.
            worker_steps = per_worker * fragment
            new["minibatch_size"] = math.ceil(batch / worker_steps) * worker_steps
        place = self.document.where("config", "num_workers")
        self._set(("config", "rollout_fragment_length"), new["rollout_fragment_length"], place)
        for key, value in new.items():
            self._set_default(("config", key), value, place)
        for key in ("train_batch_size", *_LAYOUT[:2], *(_LAYOUT[3:] if replays else ())):
            self._pop("config", key)
        self._remarks.append(
            f"{max(1, workers)} × {per_worker} envs are now {envs}, "
            f"{f'over {runners} runners' if runners else 'in the learner process'}. "
            f"A batch is {rounds * envs * fragment:,} steps, as it was in 2020, "
            f"in fragments of {new['rollout_fragment_length']}."
        )

    def _runner_count(self, workers: int, envs: int) -> int:
        if self._value("config", "num_env_runners") is not None:
            if (given := self._number("num_env_runners", 0)) and envs % given:
                raise InputError(
                    f"{self.document.where('config', 'num_env_runners')}: {envs} envs cannot be "
                    f"shared evenly among {given} runners. Set num_envs_per_env_runner too."
                )
            return given
        if self._value("config", "num_gpus_per_worker") and list_gpus():
            return 0  # The workers ran inference on the GPU, which only the learner does now.
        maximum = min(workers, count_cpus() - 1)
        # Use at least two runners or none: a single runner is no faster than the learner alone.
        return max((count for count in range(2, maximum + 1) if envs % count == 0), default=0)

    def _translate_model(self, options: Collection[str] | None) -> None:
        custom, builtin = (("config", "model", k) for k in ("custom_model_config", "rllib_options"))
        place = self.document.where(*builtin, "use_lstm")
        if _as_literal(self._value(*builtin, "use_lstm")) and "lstm_size" not in (options or ()):
            raise InputError(
                f"{place}: use_lstm is set, but this model has no lstm_size option. Use "
                "impala_cnn_torch, or make your model recurrent as shown in docs/models.md."
            )
        if options is None:
            return
        if _as_literal(self._pop(*builtin, "use_lstm")):
            self._set_default(("config", "model", "max_seq_len"), 20, place)
            size = self._pop(*builtin, "lstm_cell_size") or 256
            self._set_default((*custom, "lstm_size"), size, place)
            self._translated.append("use_lstm → the model's lstm_size")
            if _as_literal(self._pop(*builtin, "lstm_use_prev_action_reward")):
                self._set_default((*custom, "previous_action"), True, place)
                self._remarks.append("The LSTM receives the previous action, but not the reward.")
        unsupported = [(*builtin, key) for key in _keys(self.document, *builtin)]
        if self._is_2020:
            unknown = _keys(self.document, *custom) - set(map(fold_case, options))
            unsupported += [(*custom, key) for key in unknown]
        for keys in unsupported:
            self._pop(*keys)
        if unsupported:
            names = ", ".join(sorted(keys[-1] for keys in unsupported))
            model = self._value("config", "model", "custom_model")
            self._remarks.append(f"{model} lacks these options, which are ignored: {names}.")

    def _compare_network(self) -> None:
        """Say how the network differs from the one that this file had in 2020."""
        model = self._value("config", "model", "custom_model")
        given = _keys(self.document, "config", "model", "custom_model_config")
        missing = [f"{key}: {value}" for key, value in _TORCH_IN_2020.items() if key not in given]
        if not self._names_model:
            self._remarks.append(
                "With no custom_model, 2020 built RLlib's own network from conv_filters, in "
                f"TensorFlow unless use_pytorch was set. This run uses {model}, a different "
                "network. nature_cnn is the closest to RLlib's."
            )
        elif model == "impala_cnn_torch" and missing:
            self._remarks.append(
                "impala_cnn_torch now has TensorFlow's initialisation and padding, and a "
                "near-uniform first policy. For 2020's layers, which used torch's defaults, add "
                f"{{{', '.join(missing)}}} to custom_model_config."
            )

    def _value(self, *keys: str) -> Any:
        return self.document.section(*keys).data

    def _number(self, key: str, default: int) -> int:
        value = self._value("config", key)
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 <= value < math.inf or value % 1:
            place = self.document.where("config", key)
            raise InputError(f"{place}: {key} should be a whole number, not {value!r}.")
        return int(value)

    def _pop(self, *keys: str) -> Any:
        value, self.document = self._value(*keys), self.document.without(*keys)
        return value

    def _set(self, keys: tuple[str, ...], value: Any, place: str | None = None) -> None:
        self.document = self.document.replacing(keys, value, place)

    def _set_default(self, keys: tuple[str, ...], value: Any, place: str | None = None) -> None:
        if self._value(*keys) is None:
            self._set(keys, value, place)

    def _ignore(self, *keys: str) -> None:
        if keys[-1] in _keys(self.document, *keys[:-1]):
            self._pop(*keys)
            self._ignored.append(keys[-1])

    def _move(self, old: tuple[str, ...], new: tuple[str, ...]) -> None:
        given, place = self._value(*old), self.document.where(*old)
        if isinstance(given, dict) and isinstance(later := self._value(*new), dict):
            given = given | later
            self._pop(*new)
        if given is None or self._value(*new) is not None:
            self._ignore(*old)
        else:
            self._pop(*old)
            self._set(new, given, place)
            if old[-1] != new[-1]:
                self._translated.append(f"{old[-1]} → {new[-1]}")


def _keys(document: Document, *keys: str) -> set[str]:
    data = document.section(*keys).data
    return set(map(fold_case, data)) if isinstance(data, dict) else set()


def _as_literal(value: Any) -> Any:
    """Parse a string as a literal. The 2020 kit had `explore: True,`, which YAML reads as text."""
    if not isinstance(value, str):
        return value
    word = value.rstrip(", ").lower()
    return {"true": True, "false": False, "none": None, "null": None}.get(word, word)
