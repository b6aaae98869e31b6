"""The `figure` key, when it is a mapping that describes a sweep plot."""

from dataclasses import dataclass

from adaptnet.errors import UserError


@dataclass(frozen=True)
class PlotConfig:
    """Unset fields are inferred from the sweep."""

    metric: tuple[str, ...] = ()  # columns of results.csv; each gets a row of panels
    x: str | None = None  # a swept key, or `epoch` or `step` for curves
    by: str | None = None  # a swept key: a line for each value
    panels: str | None = None  # a swept key: a panel for each value
    mark_lowest: bool = False  # a star on each line's lowest point
    name: str = "sweep_plot"  # the stem of its file names
    title: str | None = None
    caption: str = ""  # prepended to the generated caption

    def __post_init__(self) -> None:
        if not self.name.isidentifier():
            raise UserError(
                f"figure.name must be an identifier, such as my_plot, got {self.name!r}."
            )
