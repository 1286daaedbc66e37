"""The options of every command that reads a source: `open_dataset`'s keywords."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ..datasets.detection import FORMATS
from ..datasets.downloads import DOWNLOADS
from ..datasets.formats.dsprites import SUBSETS
from ..images.fit import CHANNEL_ORDERS, FILTERS, FITS


def _option(help: str, metavar: str = "NAME") -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Reading the source")


Split = Annotated[str | None, _option("Such as train, or train+test. Without it, all are read.")]
Subset = Annotated[str | None, _option(f"Of dSprites: {', '.join(SUBSETS)}.")]
Format = Annotated[str | None, _option(f"For a folder with several: {', '.join(FORMATS)}.")]
Key = Annotated[str | None, _option("The array or member that holds the images.")]
LabelKey = Annotated[str | None, _option("The array or member that holds the labels.")]
Layout = Annotated[str | None, _option("An array's axes, such as NHWC, NCHW or NHW.", "AXES")]
PixelRange = Annotated[str | None, _option("Black and white, such as 0,1 or -1,1.", "LOW,HIGH")]
Folders = Annotated[
    str | None, _option("What each level of folders is, such as split/class, or none.", "LEVELS")
]
Exclude = Annotated[list[str] | None, _option("Leave out matching files. It may repeat.", "GLOB")]
Background = Annotated[
    str | None, _option("Under transparency: white by default, a colour, or none.", "COLOUR")
]
Size = Annotated[str | None, _option("Fit the images to this size: 64, or 64x48.", "HxW")]
Fit = Annotated[str | None, _option(f"How they reach the size: {', '.join(FITS)}.")]
Resize = Annotated[str | None, _option(f"The filter for that: {', '.join(FILTERS)}.")]
Channels = Annotated[int | None, _option("1 for grey, 3 for colour.", "N")]
ChannelOrder = Annotated[
    str | None, _option(f"{' or '.join(CHANNEL_ORDERS)}, which reverses them.")
]
Download = Annotated[str | None, _option(f"Fetch into the source: {', '.join(DOWNLOADS)}.")]
DownloadFrom = Annotated[str | None, _option("Another address that has the same files.", "URL")]

SOURCE_OPTIONS = {
    "split": Split,
    "subset": Subset,
    "format": Format,
    "key": Key,
    "label_key": LabelKey,
    "layout": Layout,
    "pixel_range": PixelRange,
    "folders": Folders,
    "exclude": Exclude,
    "background": Background,
    "size": Size,
    "fit": Fit,
    "resize": Resize,
    "channels": Channels,
    "channel_order": ChannelOrder,
    "download": Download,
    "download_from": DownloadFrom,
}


def with_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds them all to a command, whose parameter `source_options` gets those that were given."""

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in SOURCE_OPTIONS}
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
