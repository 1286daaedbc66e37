"""Options that several commands share, above all `open_dataset`'s keywords.

Choices are written out, since importing their tables would import torch. A test compares them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

SOURCE_PANEL, LATENTS_PANEL = "Reading the source", "Latents"


def option(metavar: str, help: str, default: str | bool = True, panel: str | None = None) -> Any:
    """Return a Typer option that takes a value. `default` describes one that is not a value."""
    return typer.Option(help=help, metavar=metavar, show_default=default, rich_help_panel=panel)


def _source(metavar: str, help: str, default: str | bool = False, kind: Any = str) -> Any:
    return Annotated[kind | None, option(metavar, help, default, SOURCE_PANEL)]


MODEL_HELP = (
    "A checkpoint's or model folder's path or URL, transformers:NAME, timm:NAME, diffusers:NAME or "
    "taskonomy:TASK. A name on the hub may end in @REVISION."
)
_TASKONOMY = "Taskonomy and FCN5 models"
Weights = Annotated[
    str | None,
    option("PATH", "Your checkpoint for timm or diffusers, or the folder or URL of Taskonomy's."),
]
Fields = Annotated[
    list[str] | None,
    option(
        "LIST", "The model's outputs to keep, such as features,patches.", "its usual", LATENTS_PANEL
    ),
]
Normalize = Annotated[
    bool | None,
    typer.Option(
        "--normalize", help="Scale embeddings to unit length.", rich_help_panel=LATENTS_PANEL
    ),
]
GroupNorm = Annotated[
    bool | None,
    typer.Option(help="Apply the final GroupNorm.", show_default="on", rich_help_panel=_TASKONOMY),
]

SOURCE_OPTIONS = {
    "split": _source("NAME", "The splits to read, such as train or train+test.", "all"),
    "subset": _source(
        "NAME", "A subset of dSprites: shape, position, scale, orientation, restricted."
    ),
    "format": _source("NAME", "The format to read, if the folder holds several.", "detected"),
    "key": _source(
        "NAME",
        "The array, column or archive member that holds the images; or cameras, with commas.",
        kind=list[str],
    ),
    "fps": _source("X", "Take this many of a video's frames each second.", "all", float),
    "label_key": _source("NAME", "The array, column or archive member that holds the labels."),
    "layout": _source("AXES", "The order of an array's axes, such as NHWC, NCHW or NHW."),
    "pixel_range": _source("LOW,HIGH", "The values of black and white, such as 0,1 or -1,1."),
    "folders": _source("LEVELS", "What each level of folders means, such as split/class, or none."),
    "exclude": _source("GLOB", "Leave out the files that match. Can be repeated.", kind=list[str]),
    "background": _source(
        "COLOUR", "The colour under transparent pixels, or none to drop alpha.", "white"
    ),
    "size": _source("HxW", "Resize the images to this size, such as 64 or 64x48."),
    "fit": _source(
        "NAME",
        "How images are fitted to the size: squash, crop, resize-crop, top-left, tf1, "
        "resize-crop-floor, adm, buckets.",
    ),
    "resize": _source(
        "NAME", "The resampling filter: nearest, box, bilinear, hamming, bicubic, lanczos."
    ),
    "crop_fraction": _source(
        "X", "Resize to the size over this, and keep the centre, such as 0.875.", kind=float
    ),
    "bucket_step": _source("PIXELS", "Each side of a bucket is a multiple of this.", "64", int),
    "min_side": _source("PIXELS", "The smallest side of a bucket.", "256, or less if small", int),
    "max_side": _source("PIXELS", "The largest side of a bucket.", "1024, or twice the size", int),
    "upscale": Annotated[
        bool | None,
        typer.Option(
            help="Enlarge small images to fill their buckets.",
            show_default="on",
            rich_help_panel=SOURCE_PANEL,
        ),
    ],
    "channels": _source("N", "The number of channels: 1 for grey, 3 for colour.", kind=int),
    "channel_order": _source("NAME", "The order of the colour channels: rgb, bgr."),
    "download": _source(
        "NAME", "Download this dataset into the source's folder: mnist, cifar10, cifar100, svhn."
    ),
    "download_from": _source("URL", "A mirror to download it from."),
}


def with_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the source options to a command, whose `source_options` gets those that were given."""

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in SOURCE_OPTIONS}
        options["key"] = ",".join(options["key"]) if options["key"] else None
        command(**arguments, source_options={k: v for k, v in options.items() if v is not None})

    keyword = inspect.Parameter.KEYWORD_ONLY
    own = inspect.signature(command, eval_str=True).parameters
    parameters = [p.replace(kind=keyword) for name, p in own.items() if name != "source_options"]
    parameters += [
        inspect.Parameter(name, keyword, default=None, annotation=annotation)
        for name, annotation in SOURCE_OPTIONS.items()
    ]
    wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapped
