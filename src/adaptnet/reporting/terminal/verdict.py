"""Formats a verdict: the comparison of a model with its baselines."""

from adaptnet.inference.scores import build_class_score_rows, get_metric_title
from adaptnet.inference.verdict import Verdict
from adaptnet.reporting.formatting import SPLIT_NAMES

_MAX_LISTED_CLASSES, _MAX_LISTED_COLUMNS = 10, 5
_MIN_RELATIVE_CHANGE = 1e-3  # of a listed column, as a fraction of the first one's
_BASELINE_NAMES = {"constant": "constant baseline", "linear": "linear model"}
_ADVICE = {
    "constant": "Do not rely on it: the inputs may say little about the target, or it may need "
    "more rows or more training.",
    "linear": "The simpler model=linear may serve as well.",
}


def build_score_rows(verdict: Verdict, model_name: str) -> list[tuple[str, ...]]:
    """Return a table's header, the model's scores, and each baseline's scores."""
    metrics = list(verdict["scores"]["model"])
    labels = {"model": model_name, **_BASELINE_NAMES}
    if verdict["linear_rows"]:
        labels["linear"] += f" (of {verdict['linear_rows']:,} rows)"
    title = f"{verdict['rows']:,} {SPLIT_NAMES[verdict['split']]} rows"
    if "entities" in verdict:
        title = (
            f"{verdict['rows']:,} rows of {verdict['entities']:,} new {verdict['column']!r} values"
        )
    rows = [(title, *map(get_metric_title, metrics))]
    for predictor, scores in verdict["scores"].items():
        cells = ("-" if scores[metric] is None else f"{scores[metric]:.5g}" for metric in metrics)
        rows.append((labels[predictor], *cells))
    return rows


def build_class_rows(verdict: Verdict) -> list[list[str]]:
    """Return the table of each class's scores, or no rows for a regression or many classes."""
    class_scores = verdict.get("per_class", {})
    is_listed = 0 < len(class_scores) <= _MAX_LISTED_CLASSES
    return build_class_score_rows("class", class_scores) if is_listed else []


def format_details(verdict: Verdict) -> list[str]:
    """Return the lines on calibration and on the most important columns, where they apply."""
    lines = []
    if split := verdict.get("calibrated_on"):
        lines.append(
            f"Its probabilities are calibrated on the {SPLIT_NAMES[split]} rows. The log_loss of "
            "training is that of the raw outputs."
        )
    changes = list(verdict.get("importance", {}).items())[:_MAX_LISTED_COLUMNS]
    changes = [item for item in changes if item[1] > _MIN_RELATIVE_CHANGE * changes[0][1]]
    if cells := [f"{name} ({float(f'{change:.3g}'):g})" for name, change in changes]:
        quantity = "prediction" if "rmse" in verdict["scores"]["model"] else "probability"
        heading = f"Most important columns (mean change of a {quantity} when shuffled)"
        lines.append(f"{heading}: {', '.join(cells)}")
    return lines


def format_conclusion(verdict: Verdict, model_name: str, is_linear: bool) -> str:
    beats, metric = dict(verdict["beats"]), get_metric_title(verdict["judged_by"])
    if is_linear:  # A linear model is not expected to beat the linear baseline.
        beats.pop("linear", None)
    if leak := verdict.get("target_leak"):
        return leak
    if verdict["split"] == "train":
        return "No rows were held out, so these scores do not show how it does on new rows."
    if not beats:
        return "These rows are all of one class, so they cannot rank the models."
    if set(beats.values()) == {"yes"}:
        baselines = " and the ".join(_BASELINE_NAMES[baseline] for baseline in beats)
        return f"The {model_name} beats the {baselines} in {metric}."
    sentences = []
    for baseline, result in beats.items():
        name, advice = _BASELINE_NAMES[baseline], _ADVICE[baseline]
        if result == "unclear":
            reason = f"on these rows, its lead in {metric} is within chance"
            sentences.append(f"The {model_name} does not clearly beat the {name}: {reason}.")
        elif result == "no":
            sentences.append(f"The {model_name} does not beat the {name} in {metric}. {advice}")
    return "\n".join(sentences)
