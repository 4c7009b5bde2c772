"""Folders of images in, grids of pictures out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from sccnf.errors import SccnfError
from sccnf.files.arrays import Array
from sccnf.files.atomic import replacing

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
MAX_SIDE = 512
_DEEP_MODES = ("I", "F")  # grey of more than 8 bits
_ORIENTATION = 0x0112  # the EXIF tag; values from 5 up swap height and width


def read_image_folder(folder: Path, resize: int | None = None) -> tuple[Array, list[str] | None]:
    """All images under ``folder`` in order of name, and the subfolder of each if there are subfolders.

    The array has shape ``(images, height, width)`` if all are grey, and otherwise ends in a channel axis.
    ``resize`` crops each to its central square and scales that to this many pixels a side.
    """
    paths = sorted(_image_files(folder))
    if not paths:
        raise SccnfError(f"{folder} holds no images: looked for {', '.join(IMAGE_SUFFIXES)}")
    loose = [path for path in paths if path.parent == folder]
    if 0 < len(loose) < len(paths):
        raise SccnfError(f"{loose[0]} has no class: other images are in subfolders, so move it into one")
    mode = _common_mode(paths, resize)
    images = []
    for path in paths:
        with _opened(path) as image:
            upright = ImageOps.exif_transpose(image).convert(mode)
            if resize is not None:
                upright = ImageOps.fit(upright, (resize, resize), Image.Resampling.LANCZOS)
            images.append(np.asarray(upright))
    return np.stack(images), None if loose else [path.relative_to(folder).parts[0] for path in paths]


def write_grid(path: str | Path, images: Array, columns: int) -> None:
    """Lay out 8-bit ``images`` of shape ``(images, height, width, channels)`` row by row, a pixel apart."""
    count, height, width, channels = images.shape
    rows = -(-count // columns)
    cells = np.pad(images, [(0, rows * columns - count), (0, 1), (0, 1), (0, 0)], constant_values=128)
    sheet = cells.reshape(rows, columns, height + 1, width + 1, channels).swapaxes(1, 2)
    sheet = sheet.reshape(rows * (height + 1), columns * (width + 1), channels)[:-1, :-1]
    with replacing(path) as stream:
        Image.fromarray(sheet[:, :, 0] if channels == 1 else sheet).save(stream, "PNG")


def _image_files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            if not name.startswith(".") and name.lower().endswith(IMAGE_SUFFIXES):
                yield Path(parent, name)


def _common_mode(paths: list[Path], resize: int | None) -> str:
    """The plainest mode that loses nothing of any image. Sizes are checked on the way."""
    modes: dict[str, Path] = {}
    first_size = None
    for path in paths:
        with _opened(path) as image:
            size = image.size[::-1] if image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8) else image.size
            base = image.mode.partition(";")[0]
            plain = "L" if base in ("1", "L", "LA") else "RGB"
            if image.has_transparency_data:
                plain += "A"
            modes.setdefault(base if base in _DEEP_MODES else plain, path)
        first_size = first_size or size
        if resize is None and (size != first_size or max(size) > MAX_SIDE):
            other = f"{paths[0]} is {first_size[0]} x {first_size[1]}"
            problem = other if size != first_size else f"the limit is {MAX_SIDE} a side"
            raise SccnfError(f"{path} is {size[0]} x {size[1]} pixels, but {problem}: use --resize")
    if len(modes) > 1 and (deep := [path for mode, path in modes.items() if mode in _DEEP_MODES]):
        other_path = next(path for path in modes.values() if path != deep[0])
        raise SccnfError(f"{deep[0]} and {other_path} differ in bit depth, so their values cannot be compared")
    if len(modes) == 1:
        return next(iter(modes))
    plain = "RGB" if any("RGB" in mode for mode in modes) else "L"
    return f"{plain}A" if any("A" in mode for mode in modes) else plain


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
        raise SccnfError(f"cannot read {path}: {cause}") from error
