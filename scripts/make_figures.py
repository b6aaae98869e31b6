"""Run the experiments, and regenerate the images under docs/images.

python scripts/make_figures.py [NAME ...]
"""

import argparse
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from matplotlib.collections import PolyCollection
from PIL import Image

import adaptnet
from adaptnet.reporting.context import ReportContext
from adaptnet.reporting.figures import one_input
from adaptnet.reporting.figures.comparison import require_full_input_slice
from adaptnet.reporting.figures.plot import Plot, create_figure
from adaptnet.reporting.figures.style import DIVERGING_COLORMAP, FOREGROUND_COLOR, use_report_style
from adaptnet.reporting.figures.surface_renderer import SurfaceRenderer

IMAGE_DIRECTORY = Path(__file__).parents[1] / "docs" / "images"
EXPERIMENTS = (
    "three_joints",
    "universal_approximation",
    "inductive_bias",
    "learned_basis",
    "depth_vs_width",
    "extrapolation",
    "double_descent",
    "grokking",
    "lr_transfer",
    "deep",
    "pinn",
    "superposition",
)
# The report figures that docs/inspection.md shows, and the overrides of each one's run.
EXAMPLES = {
    "units": "model.width=3 optimizer.lr=0.03 seed=1",
    "loss_surface": "data=line data.rows=20 data.scaling=none model=linear optimizer=sgd "
    "optimizer.lr=0.05 trainer.batch_size=null trainer.epochs=100",
    "surface": "data=moons model=mlp model.width=8",
    "sweep_plot": "data=spirals model=mlp model.depth=2 model.width=4,8,16,32,64 optimizer=sgd "
    "optimizer.lr=0.01,0.03,0.1,0.3,30 seed=0,1,2 trainer.epochs=60 figure={metric:test.log_loss}",
}


def save_image(name: str, png: bytes) -> None:
    """Save with a 256-color palette, which takes a third of the space."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.quantize(256, kmeans=2).save(IMAGE_DIRECTORY / f"{name}.png", optimize=True)


def train_run(directory: Path, overrides: str) -> ReportContext:
    model = adaptnet.train(overrides=overrides.split(), folder=directory, verbose=False)
    return ReportContext(model, model.load_dataset())


def render_hero(directory: Path) -> bytes:
    curve = train_run(directory / "curve", "experiment=three_joints")
    spirals = train_run(
        directory / "spirals", "data=spirals model=mlp model.width=16 model.depth=3"
    )
    with use_report_style():
        figure, ((left, right),) = create_figure(1, 2, 5, 11, width_ratios=[1.15, 1])
        view = require_full_input_slice(curve, 1)
        regions = curve.compute_regions(view)
        one_input.draw_fit(left, curve, view, view.box, regions, splits=("train",))
        left.set_title("One input: each ReLU unit adds a joint", size=12)
        left.set(xlabel="x", ylabel="y")

        view = require_full_input_slice(spirals, 2)
        renderer, regions = SurfaceRenderer(spirals, view), spirals.compute_regions(view)
        logits = (regions.slopes[:, 0] * regions.centers).sum(1) + regions.offsets[:, 0]
        colors = DIVERGING_COLORMAP(0.5 + 0.36 * np.tanh(logits / np.median(np.abs(logits))))
        polygons = [view.to_data_units(polygon) for polygon in regions.polygons]
        right.add_collection(
            PolyCollection(polygons, fc=colors, ec=(FOREGROUND_COLOR, 0.55), lw=0.3)
        )
        renderer.draw_contours(right)
        renderer.draw_training_points(right, marker_size=10)
        renderer.configure_axes(right)
        right.set_title(f"Two inputs: 48 units make {regions.count:,} linear regions", size=12)
        return Plot("hero", "", "", figure).render()[0]


def render_figure(name: str, directory: Path) -> bytes:
    if name == "hero":
        return render_hero(directory)
    if name in EXAMPLES:
        train_run(directory, EXAMPLES[name])
        adaptnet.inspect(directory)
    else:
        overrides = [f"hydra.{mode}.dir='{directory}'" for mode in ("run", "sweep")]
        command = [sys.executable, "-m", "adaptnet", "train", f"experiment={name}", *overrides]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return (directory / "figures" / f"{name}.png").read_bytes()


def main() -> None:
    names = ("hero", *EXAMPLES, *EXPERIMENTS)
    parser = argparse.ArgumentParser(description="Regenerate the images under docs/images.")
    parser.add_argument("names", nargs="*", default=names, help=f"of {', '.join(names)}")
    IMAGE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as temporary_directory:
            start_time = time.perf_counter()
            png = render_figure(name, Path(temporary_directory) / name)
            print(f"{name}: {time.perf_counter() - start_time:.1f} s", flush=True)
        save_image(name, png)


if __name__ == "__main__":
    main()
