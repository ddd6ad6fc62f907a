"""An evaluation's headline metric, which is the first that it declares and the one that its figures show."""

from dataclasses import dataclass, replace
from functools import cached_property

from orchestrator.report.captions import describe_images
from orchestrator.report.charts import Trace
from orchestrator.report.configurations import Configuration, short_names
from orchestrator.report.estimates import Estimate, PooledResult, grouped
from orchestrator.report.palette import Palette
from orchestrator.report.wording import label_with_unit, upper_first
from tasks.evaluations.declarations import Declarations, Metric

Points = list[tuple[float, PooledResult]]
"""The points of one curve, each an x value and the result that gives its y value."""


@dataclass(frozen=True)
class Headline:
    """The main metric of one kind of evaluation, with its value for each result and helpers for labelling figures."""

    kind: str
    name: str
    metric: Metric
    estimates: dict[PooledResult, Estimate]
    palette: Palette
    declared: Declarations
    by_model: bool
    """Whether each model gets its own panels, which it does if some model has several strategies or recipes."""

    @classmethod
    def of(cls, results: list[PooledResult], declared: Declarations, palette: Palette) -> "Headline | None":
        """Return the main metric of one kind of evaluation's results, or None if no result has finished."""
        metrics = declared.in_order(metric for result in results for metric in result.metrics)
        if not metrics:
            return None
        name = metrics[0]
        estimates = {result: estimate for result in results if (estimate := result.estimate(name))}
        configs = {result.config for result in results}
        per_model = grouped(configs, lambda config: (config.sweep, config.dataset, config.model))
        by_model = any(len(methods) > 1 for methods in per_model.values())
        return cls(results[0].evaluation.kind, name, declared.metric(name), estimates, palette, declared, by_model)

    @property
    def axis_label(self) -> str:
        """The label for a chart axis that shows the metric, such as "Certified accuracy (%)"."""
        return upper_first(label_with_unit(self.metric))

    @property
    def sign(self) -> int:
        """The factor that makes higher values of the metric better: -1 if lower is better, and otherwise 1."""
        return -1 if self.metric.better == "lower" else 1

    @cached_property
    def _datasets(self) -> set[str]:
        return {result.config.dataset for result in self.estimates}

    @cached_property
    def _models(self) -> set[str]:
        return {result.config.model for result in self.estimates}

    @cached_property
    def subject(self) -> str:
        """The opening words of a figure's caption: the metric, the model if there is only one, and the data."""
        text = f"{upper_first(self.metric.label)} ({next(iter(self.estimates)).evaluation_name})"
        if len(self._models) == 1:
            text += f" of {min(self._models)}"
        return f"{text} on {describe_images(list(self.estimates))}"

    def caption(self, against: str, intervals: bool = True) -> str:
        """Return the caption for a chart of the metric against the quantity that `against` describes."""
        ending = ", with 95% confidence intervals." if intervals and self.metric.hits else "."
        return f"{self.subject}, against {against}{ending}"

    def panel_title(self, config: Configuration, settings_label: str) -> str:
        """Return the title of the chart panel in which a configuration is drawn.

        It consists of the dataset if there are several, the model if several have separate panels, and the evaluation's
        settings as given in `settings_label`.
        """
        words = []
        if len(self._datasets) > 1:
            words.append(config.dataset)
        if self.by_model and len(self._models) > 1:
            words.append(config.model)
        if settings_label:
            words.append(settings_label)
        return ", ".join(words)

    def legend_names(self, configs: list[Configuration]) -> dict[Configuration, str]:
        """Return each configuration's name in a chart's legend, leaving out what the panel titles already say."""
        return short_names(configs, ("sweep", "method") if self.by_model else ("sweep", "model", "method"))

    def trace(self, name: str, points: Points, joined: bool = True) -> Trace:
        """Return a curve of the metric through the given results, with confidence intervals if all of them have one."""
        points = sorted(points, key=lambda point: point[0])
        estimates = [self.estimates[result] for _, result in points]
        scale = self.metric.scale
        hue = self.palette.hue(points[0][1].config)
        values = [scale * estimate.value for estimate in estimates]
        trace = Trace(name, hue, [x for x, _ in points], values, joined=joined)
        low = [scale * estimate.low for estimate in estimates if estimate.low is not None]
        high = [scale * estimate.high for estimate in estimates if estimate.high is not None]
        return replace(trace, low=low, high=high) if len(low) == len(points) else trace

    def merits(self) -> dict[Configuration, float]:
        """Return each configuration's mean of the metric over all its evaluations, signed so that higher is better."""
        return {
            config: self.sign * sum(self.estimates[result].value for result in results) / len(results)
            for config, results in grouped(self.estimates, lambda result: result.config).items()
        }
