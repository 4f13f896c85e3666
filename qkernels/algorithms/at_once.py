"""The quickest method: one look at the float model's inputs, and rounding to nearest."""

from __future__ import annotations

from qkernels.algorithms import nearest
from qkernels.algorithms.feeders import Replay
from qkernels.algorithms.folding import Folding
from qkernels.algorithms.job import Job, Made, Outcome
from qkernels.algorithms.recipe import needs_data
from qkernels.algorithms.smoothing import Tuner
from qkernels.algorithms.statistics import Observation, observe
from qkernels.model import layers
from qkernels.nn import is_linear


def observed(job: Job, must_reach: bool) -> tuple[dict[str, Observation], Folding | None]:
    """The linear layers' inputs in the float model and, if the job folds, the factors that they lead to."""
    if job.calibrate is None:
        return {}, None
    linear = [name for name in job.sites if is_linear(job.model.get_submodule(name))]
    replay = Replay(job.calibrate) if job.fold else None
    with job.store.running():
        observations = observe(job.model, linear, replay or job.calibrate)
    for name, observation in observations.items():
        with layers.naming(name):
            observation.check_finite()
            if must_reach and not observation.reached and needs_data(job.recipes[name]):
                raise ValueError("calibration never reached it; run data through it, or name it in skip")
    return observations, None if replay is None else Folding(job.model, job.recipes, replay, observations)


class AtOnce:
    """Tries each layer, and builds it again when asked: keeping it would hold a second, smaller model."""

    doing, unit = "Measuring", "layer"

    def __init__(self, job: Job) -> None:
        self.job, self.steps = job, [[name] for name in job.sites]
        self.observations, self.folding = observed(job, must_reach=True)

    def _tuner(self, name: str) -> Tuner:
        recipe = self.job.recipes[name]
        if self.folding is not None:
            return Tuner(
                self.folding.module(name), recipe._replace(smooth=None), self.folding.observation(name)
            )
        return Tuner(self.job.model.get_submodule(name), recipe, self.observations.get(name))

    def _layer(self, name: str) -> Made:
        model, recipe = self.job.model, self.job.recipes[name]
        if not is_linear(model.get_submodule(name)):
            error = nearest.error(model.get_submodule(name), recipe)
            return Made(lambda: nearest.build(model.get_submodule(name), recipe), Outcome(error))
        tuner = self._tuner(name)
        choice, error = tuner.choose()
        alpha, factors = choice.alpha, tuner.factors(choice)
        if self.folding is not None:
            alpha, factors = self.folding.alphas.get(name), self.folding.columns.get(name)
        amax = None if tuner.observation is None else self.observations[name].amax
        smoothed = amax if amax is None or factors is None else amax / factors
        outcome = Outcome(error, alpha, choice.clip if recipe.static else None, amax, smoothed)
        return Made(lambda: self._tuner(name).build(choice, self.job.simulate), outcome)

    def quantize(self, step: int) -> dict[str, Made]:
        (name,) = self.steps[step]
        with layers.naming(name):
            return {name: self._layer(name)}

    def resume(self, step: int, made: dict[str, Made]) -> None:
        """No layer depends on another."""
