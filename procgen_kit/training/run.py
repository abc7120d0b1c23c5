"""Build the parts of one training run, and load its checkpoint. `loop.py` trains it."""

import zlib
from typing import Any

from evaluator.limits.capacity import count_cpus
from procgen_kit.learning.execution.gpu_check import choose_gpu_share
from procgen_kit.learning.execution.hardware import Threads, choose_threads, prepare_process
from procgen_kit.learning.seeds import Stream, seed_all, seed_sequence
from procgen_kit.plugins.scan import PluginKind
from procgen_kit.rllib.algorithm import AlgorithmSpec, KitAlgorithm
from procgen_kit.runs.callbacks import Callbacks
from procgen_kit.runs.checkpoints import Checkpoint, passes_each_model_option
from procgen_kit.runs.monitor import StopMonitor
from procgen_kit.runs.recorder import Recorder
from procgen_kit.runs.spec import RunSpec
from procgen_kit.sampling.make_env import describe_path
from procgen_kit.training.envs import TrainingEnvs
from procgen_kit.training.plugin_checks import PluginChecks
from procgen_kit.training.state import RunState


class TrainingRun:
    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec
        settings = spec.experiment.config
        gpus = choose_gpu_share(settings)
        threads = _prepare_process(spec)
        saved: dict[str, Any] = {}
        pretrained: dict[str, Any] = {}
        if spec.checkpoint:
            saved = spec.checkpoint.state(spec.run.replay_folder if spec.same_run else None)
        elif spec.weights_from:
            pretrained = Checkpoint.open(spec.weights_from).state()
        each_model_option = not (saved or pretrained) or passes_each_model_option(
            saved or pretrained
        )

        self.envs = TrainingEnvs(spec, saved, threads)
        self.counters = self.envs.counters
        self.batch_steps = self.envs.first_batch_steps
        """The engine steps that the next batch is expected to take."""
        self.algorithm = self._make_algorithm(gpus, each_model_option)
        self.policy = self.algorithm.get_policy()
        name = settings.callbacks
        callbacks = spec.registry.load(PluginKind.CALLBACKS, name) if name else Callbacks
        self.callbacks: Callbacks = callbacks(self.algorithm)
        self.state = RunState(self.envs, self.algorithm, self.callbacks)
        self.envs.connect(self.policy, self.state.policy_saver, self.heartbeat, each_model_option)
        if saved:
            self.state.load_state_dict(saved, spec.same_run)
        elif pretrained:
            self.policy.load_weights(pretrained["policy"]["model"])

        self.checks = PluginChecks(self.algorithm, self.callbacks, self.envs, is_new=not saved)
        source = self.envs.source
        self.recorder = Recorder(spec.run, spec.experiment, self.counters, self.callbacks, source)
        self.monitor = StopMonitor(spec.run, spec.experiment.stop, self.counters, source)
        print(f"Sampling: {describe_path(self.envs.env, settings)}")
        print(f"Network: {self.policy.describe()}")

    def heartbeat(self, phase: str, done: float) -> None:
        """Call often during long work. Reports progress, and raises `Stopped` at a limit."""
        self.recorder.add_episodes(self.envs.source.take_episodes())
        self.monitor.heartbeat(phase, done)

    def close(self) -> None:
        self.algorithm.stop()
        self.recorder.close()
        self.envs.close()

    def _make_algorithm(self, gpus: float, each_model_option: bool) -> KitAlgorithm:
        spec = self.spec
        experiment = spec.experiment.with_config(
            {"rollout_fragment_length": self.envs.fragment_length}
        )
        algorithm_spec = AlgorithmSpec(
            experiment=experiment,
            registry=spec.registry,
            run=spec.run,
            env=self.envs.env,
            counters=self.counters,
            gpus=gpus,
            each_model_option=each_model_option,
            sample_fragment=self.envs.sample_fragment,
            before_learning=lambda batch: self.recorder.add_batch(batch),
            heartbeat=self.heartbeat,
        )
        return spec.registry.load(PluginKind.ALGORITHM, experiment.run)(algorithm_spec)


def _prepare_process(spec: RunSpec) -> Threads:
    """Set this process's threads, and seed its generators."""
    threads = choose_threads(spec.experiment.config, count_cpus())
    if spec.threads:
        threads = Threads(spec.threads, spec.threads)
    prepare_process(threads.network)
    # The statistics take the games' runs as independent, so they must not share their weights.
    games = zlib.crc32(spec.experiment.config.env_config.games_label.encode())
    seed_all(seed_sequence(spec.seed, Stream.LEARNING, games))
    return threads
