"""The one image decoder, for preparation, training and prediction."""

import contextlib
import io
import struct
from collections.abc import Iterator

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageOps

from ovwsod_jax.data import limits
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import Bytes, File

Size = tuple[int, int]
Pixels = UInt8[np.ndarray, "H W 3"]

SUFFIXES: tuple[str, ...] = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".avif",
)
# HEIC needs a plug-in for Pillow. It is listed so that such photographs are not passed over unseen.
SUFFIXES += (".jpe", ".jfif", ".ppm", ".pgm", ".heic", ".heif")
# Pillow warns above this, and refuses twice as many. Its default refuses a phone's 200 million.
if Image.MAX_IMAGE_PIXELS:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.MOST["pixels"] // 2)


@contextlib.contextmanager
def _opened(path: File) -> Iterator[Image.Image]:
    try:
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    except FileNotFoundError as error:
        raise UserError(f"there is no image {path}") from error
    except Image.UnidentifiedImageError as error:
        raise UserError(f"cannot read the image {path}: its format is not known") from error
    except (
        OSError,
        SyntaxError,
        ValueError,
        EOFError,
        struct.error,
        Image.DecompressionBombError,
    ) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read the image {path}: {cause}") from error


def read_size(path: File) -> Size:
    """The upright (height, width), from the header alone."""
    with _opened(path) as image:
        # Pillow turns a TIFF upright by itself, and its size already says so.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
        return image.size if turned in (5, 6, 7, 8) else (image.height, image.width)


def read_image(path: File) -> Pixels:
    """Upright 8-bit RGB, with anything transparent shown against white."""
    with _opened(path) as image:
        return _upright(image)


def verify(path: File) -> None:
    """Raises what `read_image` would, and for a JPEG in a fraction of the time."""
    with _opened(path) as image:
        image.draft("RGB", (1, 1))
        _upright(image)


def in_memory(image: Image.Image | np.ndarray, name: str) -> File:
    """As a file that `read_image` reads."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.shape[2:] not in ((), (3,), (4,)) or image.ndim < 2:
            raise UserError(f"{name} is {image.dtype}{list(image.shape)}, not uint8[H, W, 3]")
        image = Image.fromarray(image)
    if not (image.width and image.height):
        raise UserError(f"{name} has no pixels")
    Image.fromarray(_upright(ImageOps.exif_transpose(image))).save(data := io.BytesIO(), "PPM")
    return Bytes(name, data.getvalue())


def _upright(image: Image.Image) -> Pixels:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("its pixels are floating-point numbers; save it with 8 or 16 bits")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def resize(image: Pixels, size: Size) -> Pixels:
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR))


def scaled_size(size: Size, short_side: int, long_side: int, multiple: int = 1) -> Size:
    """`size` scaled to `short_side`, or less if it would pass `long_side`, and rounded."""
    scale = short_side / min(size)
    height, width = (short_side if side == min(size) else side * scale for side in size)
    if max(height, width) > long_side:
        scale = long_side / max(height, width)
        height, width = height * scale, width * scale
    rows, columns = (max(int(side / multiple + 0.5), 1) * multiple for side in (height, width))
    return rows, columns
