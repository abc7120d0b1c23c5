"""Run a job to its end: as a Tune trial, or in this process for a debugger."""

import dataclasses
from unittest import mock

import ray
from ray import tune

from evaluator.documents.errors import Failure
from procgen_kit.learning.hardware import local_hardware, resources
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.plugins.scan import Kind
from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.cluster import ray_session
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.nodes import largest, live_nodes
from procgen_kit.runs.progress import Progress


def train_here(job: Job) -> None:
    """No Ray and no other process, so that breakpoints work and errors keep their tracebacks."""
    algorithm = build_here(job)
    try:
        while not algorithm.train()["done"]:
            pass
    finally:
        algorithm.stop()


def build_here(job: Job) -> KitAlgorithm:
    cpus, gpus = resources(job.experiment.config, *local_hardware())
    algorithm = Catalogue(job.submission).load(Kind.ALGORITHM, job.experiment.run)
    # RLlib stores its config in Ray for workers, even with none, and that alone would start Ray.
    with mock.patch.object(ray, "put"):
        built: KitAlgorithm = algorithm({"job": dataclasses.replace(job, cpus=cpus, gpus=gpus)})
    return built


def train_under_tune(job: Job, address: str | None) -> None:
    algorithm = Catalogue(job.submission).load(Kind.ALGORITHM, job.experiment.run)
    with ray_session(address, job.submission, *local_hardware()) as scratch:
        # Tune would wait for ever for more than any one node has.
        nodes = live_nodes()
        cpus, gpus = resources(job.experiment.config, largest(nodes).cpus, largest(nodes).gpus)
        unused = sum(node.cpus for node in nodes) - cpus
        spare = min(unused, job.experiment.config.num_env_runners)
        job = dataclasses.replace(job, cpus=cpus, gpus=gpus, spare_cpus=spare, own_process=True)
        tuner = tune.Tuner(
            algorithm,
            param_space={"job": job},
            run_config=tune.RunConfig(
                name="trial",
                storage_path=scratch,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        errors = tuner.fit().errors
    if errors:
        raise Failure(_explain(job, errors[0]))


def _explain(job: Job, error: Exception) -> str:
    progress = Progress.read(job.run)
    if progress.phase == "failed" and progress.reason:
        return progress.reason
    with job.run.errors_log.open("a") as log:
        print(error, file=log)
    return "the training process died. The usual cause is a lack of memory: try a smaller batch."
