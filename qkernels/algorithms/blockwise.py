"""The careful method: block by block, with each layer calibrated on the quantized layers before it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from qkernels.algorithms import nearest
from qkernels.algorithms.aiming import Aim
from qkernels.algorithms.at_once import observed
from qkernels.algorithms.calls import Call, Trace
from qkernels.algorithms.choosing import Reader, choose, ends_of, transform_of
from qkernels.algorithms.experts import quantize_experts
from qkernels.algorithms.fitting import Fitted, error_of, fit, input_options, outcome_of
from qkernels.algorithms.job import Job, Made, Outcome, ready
from qkernels.algorithms.moments import Statistics
from qkernels.algorithms.recipe import aims
from qkernels.algorithms.schedule import Group, find_blocks, groups_of, most_runs, steps_of
from qkernels.algorithms.stream import Input, Stream
from qkernels.algorithms.transforms import Transform
from qkernels.model import layers, ranks
from qkernels.nn import Embedding, Linear, is_experts, is_linear, weight_matrix
from qkernels.tensor_like import warn_caller

T = TypeVar("T")


class Blockwise:
    """Leaves the model as it is: the new layers stand in for the old ones only while the data runs."""

    doing, unit = "Rounding", "block"

    def __init__(self, job: Job, calls: Sequence[Call], traces: Sequence[Trace]) -> None:
        self.job, self.module = job, job.model.get_submodule
        self.folding = observed(job, must_reach=False)[1] if job.fold else None
        tables = [name for name in job.sites if isinstance(self.module(name), torch.nn.Embedding)]
        self.reached = {name for trace in traces for name, _ in trace.reads}
        groups = groups_of([name for name in job.sites if name not in tables], traces)
        self._steps = steps_of([(name,) for name in tables], {}) + steps_of(groups, find_blocks(job.model))
        self.steps = [step.names for step in self._steps]
        self._tables: dict[str, Any] = {}
        with_float = any(map(aims, job.recipes.values()))
        self.stream = Stream(job.model, calls, [*self.reached, *tables], most_runs(traces), with_float)

    def quantize(self, step: int) -> dict[str, Made]:
        made: dict[str, Made] = {}
        block, stages = self._steps[step]
        for stage in stages:
            seen = self._observe(stage, block)
            for group in stage:
                own = self._group(group, seen.pop(group[0], None), block)
                self._stand_in(own)
                made |= own
        self._leave(step)
        return made

    def resume(self, step: int, made: dict[str, Made]) -> None:
        self._stand_in(made)
        self._leave(step)

    def _stand_in(self, made: dict[str, Made]) -> None:
        for name, (build, _) in made.items():
            if self.job.sites[name].table == name:
                self._tables[name] = build().weight
            forward = build().forward
            self.stream.finish(
                name, forward if self.folding is None else self.folding.unfolded(name, forward)
            )

    def _leave(self, step: int) -> None:
        if self.reached.intersection(self.steps[step]):
            self._replay(lambda: self.stream.leave(self._steps[step].block))

    def _replay(self, run: Callable[[], T], is_sound: Callable[[T], bool] = lambda _: True) -> T:
        """Every process takes the same way out, whichever of them failed."""
        failure, remembered = None, self.stream.remembers
        try:
            with self.job.store.running():
                result = run()
        except Exception as error:
            failure = error
        if remembered and ranks.anywhere(failure is not None or not is_sound(result)):
            self.stream.forget()
            result = self._replay(run)
            if not ranks.anywhere(not is_sound(result)):
                warn_caller(
                    "quantize_model: this model's blocks depend on more than the one before, so the data "
                    "runs from the start for each layer, which is slow"
                )
        elif not remembered and ranks.anywhere(failure is not None):
            raise failure or RuntimeError("quantize_model: the model raised an exception in another process")
        return result

    def _visit(
        self, leaders: Sequence[str], block: str | None, see: Callable[[str, Input], object], exact: bool
    ) -> None:
        """With the inputs as they will be once their feeders divide."""

        def divided(name: str, input: Input) -> None:
            if self.folding is not None and name in self.folding.columns:
                factors = self.folding.columns[name].to(input.rows.device)
                exact = None if input.exact is None else input.exact / factors
                input = input._replace(rows=input.rows / factors, exact=exact)
            see(name, input)

        self.stream.visit(leaders, block, divided, exact)

    def _ends(self, leader: str, block: str | None, transform: Transform) -> Tensor:
        """The range of a transformed input. A rotation's cannot be told from each channel's."""

        def run() -> Tensor:
            each = [torch.zeros(2, dtype=torch.float32, device="cpu")]
            self._visit(
                [leader], block, lambda _, x: each.append(ends_of(transform.input(x.rows)).cpu()), False
            )
            return torch.stack(each).amax(0)

        return ranks.largest(self._replay(run))

    def _observe(self, stage: Sequence[Group], block: str | None) -> dict[str, Any]:
        """By each reached group's first name: its :class:`Statistics` or, if it has experts, its inputs."""
        groups = {group[0]: group for group in stage if group[0] in self.reached}
        if not groups:
            return {}
        recipes = {name: [self.job.recipes[n] for n in group] for name, group in groups.items()}

        def run() -> dict[str, Any]:
            seen: dict[str, Any] = {}
            for name, own in recipes.items():
                module = self.module(name)
                seen[name] = [] if is_experts(module) else Statistics(weight_matrix(module), own)

            def see(name: str, input: Input) -> None:
                if isinstance(seen[name], list):
                    seen[name].append(input._replace(exact=None))
                else:
                    seen[name].add(input.rows, input.exact)

            self._visit(list(groups), block, see, any(aims(r) for own in recipes.values() for r in own))
            return seen

        def is_finite(one: Any) -> bool:
            tensors = [input.rows for input in one] if isinstance(one, list) else [one.observation.amax]
            return all(bool(tensor.isfinite().all()) for tensor in tensors)

        seen = self._replay(run, lambda seen: all(map(is_finite, seen.values())))
        for name, one in list(seen.items()):
            if isinstance(one, Statistics):
                one.finish()
                with layers.naming(name):
                    one.observation.check_finite()
                seen[name] = one if one.rows else None
        return seen

    def _group(self, group: Group, seen: Any, block: str | None) -> dict[str, Made]:
        module, recipes = self.module(group[0]), self.job.recipes
        made: dict[str, Made] = {}
        with torch.no_grad(), torch.autocast(next(module.parameters()).device.type, enabled=False):
            if is_linear(module):
                alike = defaultdict(list)
                for name in group:
                    recipe = recipes[name]
                    shares = self.job.sites[name].table
                    alike[recipe.input, recipe.smooth, recipe.static, recipe.rotate, shares].append(name)
                for names in alike.values():
                    with layers.naming(", ".join(names)):
                        made |= self._linear(names, seen, partial(self._ends, group[0], block))
            else:
                with layers.naming(group[0]):
                    made[group[0]] = ready(*self._other(module, group[0], seen))
        if self.job.calibrate is not None and seen is None and not isinstance(module, torch.nn.Embedding):
            for name, (build, outcome) in made.items():
                note = f"{outcome.rounding} without data: calibration never reached it"
                note += ", so its input's scale is not fixed" if recipes[name].static else ""
                made[name] = Made(build, outcome._replace(note=note))
        return made

    def _other(self, module: Any, name: str, inputs: list[Input] | None) -> tuple[Any, Outcome]:
        recipe, shares = self.job.recipes[name], self.job.sites[name].table
        if is_experts(module):
            # No feeder takes an expert's factors, so with fold it has none.
            return quantize_experts(module, recipe._replace(smooth=None) if self.job.fold else recipe, inputs)
        weight = self._tables.get(shares or name)
        if weight is None:
            weight = fit([Reader(module.weight.detach(), recipe)], Transform(), None)[0].weight
        table = Embedding.from_quantized(weight)
        table.stand_in_for(module)
        return table, Outcome(nearest.table_error(module.weight, weight), rounding=recipe.rounding)

    def _linear(
        self, names: list[str], seen: Statistics | None, ends_under: Callable[[Transform], Tensor]
    ) -> dict[str, Made]:
        job, folding, shares = self.job, self.folding, self.job.sites[names[0]].table
        modules: list[Any] = [
            self.module(name) if folding is None else folding.module(name) for name in names
        ]
        recipes = [job.recipes[n] if folding is None else job.recipes[n]._replace(smooth=None) for n in names]
        readers = [Reader(weight_matrix(m).detach(), r) for m, r in zip(modules, recipes, strict=True)]
        for name, (weight, _) in zip(names, readers, strict=True):
            if not all(bool(end.isfinite()) for end in weight.aminmax()):
                raise ValueError(f"{'its weight' if len(names) == 1 else name} holds NaN or Inf")
        if seen is not None and seen.drift is not None:
            aim = Aim(seen)
            readers = [
                reader._replace(weight=aim(reader.weight)) if aims(job.recipes[name]) else reader
                for name, reader in zip(names, readers, strict=True)
            ]
        choice = choose(readers, seen)
        transform, ends = transform_of(choice, [weight for weight, _ in readers], seen), None
        if recipes[0].static and seen is not None:
            ends = ends_under(transform) * choice.clip
        options = input_options(recipes[0], transform, ends)
        if shares in self._tables:
            fitted = [Fitted(self._tables[shares], recipe.rounding, None) for recipe in recipes]
        else:
            fitted = fit(readers, transform, seen)
        made = {}
        for name, module, (weight, recipe), one in zip(names, modules, readers, fitted, strict=True):
            if job.simulate:
                layer = Linear.from_float(module, recipe.weight, **options, simulate=True)
            else:
                layer = Linear.from_quantized(one.weight, module.bias, **options)
                layer.stand_in_for(module)
            error = error_of(weight, one.weight, options, seen)
            outcome = outcome_of(one, error, choice, transform, seen, static=ends is not None)
            if folding is not None and name in folding.columns and outcome.input_amax is not None:
                before = outcome.input_amax * folding.columns[name]
                outcome = outcome._replace(alpha=folding.alphas[name], input_amax=before)
            made[name] = ready(layer, outcome)
        return made
