"""The contents of a report, written as figure files and one self-contained HTML page."""

import base64
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from adaptnet.errors import UserError
from adaptnet.reporting.figures.animation import TrainingAnimation
from adaptnet.reporting.figures.plot import SIGNATURE, Plot
from adaptnet.reporting.formatting import format_value, is_finite_number

_OUTPUT_HINT = "Choose another directory with --output."
# By file suffix, the byte pattern that marks a file as adaptnet's output.
_SIGNATURES = {
    ".html": " · adaptnet</title>",
    ".json": r'\A\{\s*"count": \d+,\s*"box": [^"]+"zaslavsky_maximum": \w+\s*\}\s*\Z',
    ".png": SIGNATURE,
    ".svg": SIGNATURE,
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[object]]
    caption: str = ""


@dataclass
class ReportPage:
    title: str
    summary_fields: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # omitted content, with the reason
    equations: list[str] = field(default_factory=list)
    sections: list[Plot | TrainingAnimation | Table] = field(default_factory=list)
    regions_json: bytes | None = None

    @contextmanager
    def warn_on_error(self, warning: str) -> Iterator[None]:
        """Suppress a `UserError`, and add `warning` and the error message to the page."""
        try:
            yield
        except UserError as error:
            self.warnings.append(f"{warning} {error}")


def write_page(page: ReportPage, output_directory: Path) -> dict[str, bytes]:
    """Write `report.html`, `figures/` and `regions.json`, and return the PNGs by figure name."""
    pngs, svgs = {}, {}
    files: dict[Path, bytes | None] = {}
    for plot in page.sections:
        if isinstance(plot, Plot):
            pngs[plot.name], svgs[plot.name] = plot.render()
            files[output_directory / "figures" / f"{plot.name}.png"] = pngs[plot.name]
            files[output_directory / "figures" / f"{plot.name}.svg"] = svgs[plot.name]
    files[output_directory / "report.html"] = _render_html(page, svgs).encode(errors="replace")
    regions_path = output_directory / "regions.json"
    if page.regions_json or _can_overwrite(regions_path):  # None deletes a stale regions.json.
        files[regions_path] = page.regions_json
    if conflicts := ", ".join(str(path) for path in files if not _can_overwrite(path)):
        raise UserError(
            f"The report would replace {conflicts}, which adaptnet did not write. {_OUTPUT_HINT}"
        )
    for path, content in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # Never write through a symlink in an untrusted directory.
            if content is not None:
                path.write_bytes(content)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}. {_OUTPUT_HINT}") from None
    return pngs


def _can_overwrite(path: Path) -> bool:
    """Return whether `path` does not exist or is a file of an earlier report."""
    if not path.is_file():
        return not path.exists(follow_symlinks=False)
    if re.search(_SIGNATURES[path.suffix].encode(), path.read_bytes()):
        return True
    return path.suffix in (".png", ".svg") and _is_embedded_in_report(path)


def _is_embedded_in_report(figure_path: Path) -> bool:
    """Identify a figure of the first release, which is unsigned but embedded in its report."""
    svg, report = figure_path.with_suffix(".svg"), figure_path.parents[1] / "report.html"
    if not (svg.is_file() and report.is_file() and _can_overwrite(report)):
        return False
    return b'base64,%b"' % base64.b64encode(svg.read_bytes()) in report.read_bytes()


def _render_html(page: ReportPage, svgs: dict[str, bytes]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("adaptnet.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"svg_url": _to_svg_data_url, "format_cell": _format_table_cell}
    environment.tests |= {
        "plot": lambda section: isinstance(section, Plot),
        "animation": lambda section: isinstance(section, TrainingAnimation),
        "finite_number": is_finite_number,
    }
    return environment.get_template("report.html.jinja").render(page=page, svgs=svgs)


def _to_svg_data_url(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def _format_table_cell(value: object) -> str:
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if is_missing else format_value(value)
