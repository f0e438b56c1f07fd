import numpy as np
import pytest
from PIL import ExifTags, Image

from ovwsod_jax.data.images import read_image, read_size, scaled_size
from ovwsod_jax.errors import UserError
from tests.support import write_image


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_orientation(tmp_path, suffix):
    pixels, exif = np.zeros((16, 48, 3), np.uint8), Image.Exif()
    pixels[:, :24], exif[ExifTags.Base.Orientation] = 255, 6
    Image.fromarray(pixels).save(path := tmp_path / f"a.{suffix}", exif=exif)
    upright = read_image(path)
    assert read_size(path) == upright.shape[:2] == (48, 16)
    assert upright[:16].min() > 240 and upright[32:].max() < 15


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [
        ("L", 90, 90),
        ("I;16", 90 * 257, 90),
        ("RGBA", (0, 0, 0, 0), 255),
        ("CMYK", (0, 0, 0, 255), 0),
    ],
)
def test_other_modes_become_rgb(tmp_path, mode, colour, expected):
    Image.new(mode, (2, 1), colour).save(tmp_path / "a.tif")
    assert read_image(tmp_path / "a.tif").tolist() == [[[expected] * 3] * 2]


@pytest.mark.parametrize(("kind", "size"), [("PNG", (1, 1)), ("WEBP", (16000, 9)), ("GIF", (3, 2))])
def test_a_wrong_extension_and_odd_sizes(tmp_path, kind, size):
    Image.new("RGB", size, (0, 102, 204)).save(path := tmp_path / "a.jpg", kind, lossless=True)
    assert read_size(path) == size[::-1] and (read_image(path) == (0, 102, 204)).all()


def test_palettes_cmyk_jpegs_and_deep_pixels(tmp_path):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([9, 9, 9, 200, 0, 0])
    image.save(tmp_path / "a.png", transparency=0)
    assert read_image(tmp_path / "a.png").tolist() == [[[255] * 3, [200, 0, 0]]]
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / "a.jpg")
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg")[0, 0], (0, 255, 255), atol=2)
    for mode, name in (("I;16", "a.png"), ("I", "a.tif")):
        Image.new(mode, (1, 1), 90 * 257).save(tmp_path / name)
        assert read_image(tmp_path / name).tolist() == [[[90] * 3]]
    Image.new("F", (1, 1), 0.5).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match="floating-point"):
        read_image(tmp_path / "a.tif")


def test_a_cut_file_is_named(tmp_path):
    path = write_image(tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:800])
    with pytest.raises(UserError, match=r"cannot read the image .*a\.jpg"):
        read_image(path)


def test_scaled_size():
    assert scaled_size((375, 500), 688, 4000) == (688, 917)
    assert scaled_size((500, 100), 1152, 4000) == (4000, 800)
    assert scaled_size((333, 500), 336, 448, 14) == (294, 448)
    assert scaled_size((1, 9000), 336, 448, 14) == (14, 448)
