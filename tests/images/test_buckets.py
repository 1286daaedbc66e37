"""Aspect-ratio buckets, DiT's crop and transformers' crop, against their rules written plainly."""

import io
import math

import numpy as np
import pytest
from helpers import assert_same_array, random_images
from PIL import Image, ImageOps

from pylatent import PylatentError, decode_images, open_dataset
from pylatent.images.fit import Fitting


def bucket_list(area, step, least, most):
    buckets = {(math.isqrt(area) // step * step,) * 2}
    for width in range(least, most + 1, step):
        if (height := min(area // width // step * step, most)) >= least:
            buckets |= {(width, height), (height, width)}
    return sorted(buckets)


def kohya(size, buckets):
    """Return the bucket and the resized size, each as (width, height)."""
    ratio = size[0] / size[1]
    bucket = size if size in buckets else min(buckets, key=lambda x: abs(x[0] / x[1] - ratio))
    scale = bucket[1] / size[1] if ratio > bucket[0] / bucket[1] else bucket[0] / size[0]
    return bucket, tuple(int(side * scale + 0.5) for side in size)


def kohya_without_upscaling(size, area, step):
    def down(side):
        return int(side + 0.5) // step * step

    ratio = size[0] / size[1]
    if size[0] * size[1] > area:
        width, height = down(math.sqrt(area * ratio)), down(area / math.sqrt(area * ratio))
        if abs(width / down(width / ratio) - ratio) < abs(down(height * ratio) / height - ratio):
            size = width, int(width / ratio + 0.5)
        else:
            size = int(height * ratio + 0.5), height
    return tuple(side - side % step for side in size), size


def resized_and_cropped(image, kept, resized, resample):
    left, top = ((whole - part) // 2 for whole, part in zip(resized, kept, strict=True))
    box = left, top, left + kept[0], top + kept[1]
    return np.asarray(image.resize(resized, resample).crop(box))


def adm(image, side):
    while min(image.size) >= 2 * side:
        image = image.resize([x // 2 for x in image.size], Image.Resampling.BOX)
    resized = [round(x * (side / min(image.size))) for x in image.size]
    return resized_and_cropped(image, (side, side), resized, Image.Resampling.BICUBIC)


def saved(size, format, orientation=1, mode="RGB"):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x112] = orientation
    image = Image.fromarray(random_images(size[1], size[0], 3)).convert(mode)
    image.save(file, format, exif=exif)
    return file.getvalue(), ImageOps.exif_transpose(Image.open(file)).convert("RGB")


@pytest.mark.parametrize(
    ("side", "image", "bucket", "resized"),
    [
        (512, (500, 375), (576, 448), (597, 448)),
        (512, (1920, 1080), (640, 384), (683, 384)),
        (512, (640, 427), (640, 384), (640, 427)),
        (1024, (1920, 1080), (1344, 768), (1365, 768)),
    ],
)
def test_the_defaults_give_kohyas_buckets(side, image, bucket, resized):
    fitting = Fitting(side, side, fit="buckets")
    assert fitting.shape_of((*image[::-1], 3))[1::-1] == bucket
    corner = tuple((whole - part) // 2 for whole, part in zip(resized, bucket, strict=True))
    assert fitting.crop_top_left(*image[::-1]) == corner[::-1]


@pytest.mark.parametrize(
    ("size", "step", "least", "most", "count"),
    [
        ((512, 512), 64, 256, 1024, 17),
        ((1024, 1024), 64, 256, 2048, 41),
        ((96, 160), 8, 64, 200, 0),
    ],
)
def test_every_size_gets_the_bucket_and_crop_of_kohyas_rule(size, step, least, most, count):
    buckets = bucket_list(area := math.prod(size), step, least, most)
    assert count in (0, len(buckets))
    upscaling = Fitting(*size, fit="buckets", bucket_step=step, min_side=least, max_side=most)
    shrinking = Fitting(*size, fit="buckets", bucket_step=step, upscale=False)
    for image in [*buckets, *map(tuple, np.random.default_rng(0).integers(200, 4000, (2000, 2)))]:
        for fitting, (kept, resized) in [
            (upscaling, kohya(image, buckets)),
            (shrinking, kohya_without_upscaling(image, area, step)),
        ]:
            steps = fitting._steps(*image[::-1])
            assert (steps.after[:1:-1], steps.size[::-1]) == (kept, resized), image


def test_each_file_is_read_in_its_bucket_with_lanczos(tmp_path):
    cases = [(150, 70), "JPEG", 1], [(150, 70), "JPEG", 6], [(40, 45), "PNG", 8], [(64, 64), "PNG"]
    expected = []
    for number, case in enumerate(cases):
        data, image = saved(*case)
        (tmp_path / f"{number}.{case[1]}").write_bytes(data)
        sizes = kohya(image.size, bucket_list(64 * 64, 16, 32, 1024))
        expected.append(resized_and_cropped(image, *sizes, Image.Resampling.LANCZOS))
    data = open_dataset(tmp_path, size=64, fit="buckets", bucket_step=16)
    for row, frame in enumerate(data.__getitems__(range(4))):
        assert_same_array(frame, expected[row])
    with pytest.raises(PylatentError, match="without buckets, or read them separately"):
        data[:]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_adm_is_dits_crop(format):
    rng = np.random.default_rng(0)
    for trial in range(40):
        size, side = rng.integers(9, 300, 2).tolist(), int(rng.choice([8, 21, 32]))
        data, image = saved(size, format, trial % 8 + 1, "RGB" if trial % 5 else "L")
        assert_same_array(decode_images([data], side, "adm")[0], adm(image, side))
        grey = np.float32(image.convert("F"))[None, ..., None]
        floats = Fitting().overridden(size=side, fit="adm").apply(grey, 255)
        assert_same_array(floats[0, ..., 0], adm(image.convert("F"), side).clip(0, 255))


def test_resize_crop_floor_takes_the_upper_left_of_two_centres():
    data, image = saved((47, 32), "PNG")  # 19 columns are cropped, and torchvision starts at 10
    found = decode_images([data], 28, "resize-crop-floor", crop_fraction=0.875)[0]
    assert_same_array(found, np.asarray(image)[2:30, 9:37])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit": "crop", "bucket_step": 8}, "`bucket_step`: does nothing with `fit='crop'`"),
        ({"fit": "buckets", "size": 32}, "`bucket_step` is 64, which is more than the size"),
        ({"fit": "buckets", "size": 512, "min_side": 600}, "sides are from 576 to 1024"),
        ({"fit": "buckets", "size": 512, "max_side": 0}, "`max_side` is 0"),
        ({"fit": "buckets", "size": 512, "min_side": 8, "upscale": False}, "`min_side`: does"),
        ({"fit": "adm", "size": "32x48"}, "gives squares"),
        ({"fit": "adm", "size": 32, "crop_fraction": 0.9}, "`crop_fraction`: does nothing"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(PylatentError, match=message):
        open_dataset(random_images(1, 8, 8, 3), **options)
