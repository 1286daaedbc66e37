"""The loader as an ImageNet training backend."""

import numpy as np
import pytest
import torch
from helpers import assert_same_array, random_images
from PIL import Image
from scipy.stats import ks_2samp
from sources import decoded, encoded, tar, tfrecord, write_files, zipped
from torch.utils.data import DataLoader
from torchvision import transforms

from pylatent import Loader, Preprocess, _cpu, open_dataset
from pylatent.images.crops import Crops
from pylatent.kernels import id_numbers

FILES = {
    f"{'ab'[n % 2]}/{n}.{'png' if n == 3 else 'jpg'}": encoded(
        random_images(30 + 7 * n, 90 - 5 * n, 3, seed=n), "PNG" if n == 3 else "JPEG"
    )
    for n in range(10)
}


def boxes(ids, rows, columns, seed=0, epoch=0, area=(0.08, 1.0)):
    crops = Crops.random(np.asarray(ids), seed, epoch, area)
    return np.array([_cpu.crop_box(crops.take([n]), rows, columns) for n in range(len(ids))])


def images_by_row(loader, epoch=0):
    pairs = (zip(rows.tolist(), x.numpy(), strict=True) for rows, x in loader.raw_batches(epoch))
    return {row: image for batch in pairs for row, image in batch}


@pytest.mark.parametrize(
    ("rows", "columns", "area"),
    [(375, 500, (0.08, 1)), (500, 180, (0.08, 1)), (40, 900, (0.5, 1)), (32, 32, (0.3, 0.6))],
)
def test_crops_follow_torchvisions_distribution(rows, columns, area):
    torch.manual_seed(0)
    image, count = torch.empty(3, rows, columns), 4000
    draw = transforms.RandomResizedCrop.get_params
    expected = np.array([draw(image, area, (3 / 4, 4 / 3)) for _ in range(count)])
    found = boxes(np.arange(count), rows, columns, area=area)

    def statistics(box):
        top, left, height, width = box.T
        return top, left, height, width, height * width, height / width, top + height, top - left

    for ours, theirs in zip(statistics(found), statistics(expected), strict=True):
        assert ks_2samp(ours, theirs, method="asymp").statistic < 0.045  # p = 0.0006


def as_source(kind):
    if kind == "tfrecords":
        records = ({"image/encoded": data, "image/class/label": 1} for data in FILES.values())
        return {"a.tfrecord": b"".join(map(tfrecord, records))}
    loose, packed = dict(list(FILES.items())[:4]), dict(list(FILES.items())[4:])
    return {
        "files": FILES,
        "tar": {"0.tar": tar(FILES)},
        "mixed": loose | {"0.zip": zipped(packed)},
    }[kind]


@pytest.mark.parametrize("kind", ["files", "tar", "mixed", "tfrecords", "array", "floats"])
def test_each_image_is_its_own_crop_resized_by_pillow(tmp_path, kind):
    source = random_images(10, 40, 50, 3 if kind == "array" else 1)
    if kind not in ("array", "floats"):
        write_files(source := tmp_path, as_source(kind))
    source = np.float32(source / 255) if kind == "floats" else source
    whole = open_dataset(source)
    data = open_dataset(source, size=(12, 16), fit="resize-crop", crop_fraction=0.5)
    loader = Loader(data, 4, train=True, random_resized_crop=(0.2, 0.7), seed=5)
    found = images_by_row(loader, epoch=3)
    assert sorted(found) == list(range(10))
    for row, image in found.items():
        original = whole[row]
        box = boxes(id_numbers([data.ids[row]]), *original.shape[:2], 5, 3, (0.2, 0.7))
        top, left, height, width = box[0]
        part = Image.fromarray(original[top : top + height, left : left + width].squeeze())
        assert_same_array(image, np.atleast_3d(part.resize((16, 12), Image.BILINEAR)))


@pytest.mark.parametrize("kind", ["files", "tar"])
def test_a_crop_depends_on_the_seed_the_epoch_and_the_id_alone(tmp_path, kind):
    write_files(tmp_path, as_source(kind))
    data = open_dataset(tmp_path, size=16)

    def crops(data=data, batch_size=4, epoch=0, **options):
        loader = Loader(data, batch_size, train=True, random_resized_crop=True, **options)
        return {row: x.tobytes() for row, x in images_by_row(loader, epoch).items()}

    first = crops()
    assert crops(batch_size=3) == crops(data.in_memory()) == first
    assert crops(rank=0, world_size=2) | crops(rank=1, world_size=2) == first
    assert crops(data.subset([7, 2])) == {0: first[7], 1: first[2]}
    for other in crops(epoch=1), crops(seed=1):
        assert not set(other.values()) & set(first.values())
    repeated = crops(data.repeat(3), 30)
    assert len(set(repeated.values())) == 30
    assert repeated == crops(data.repeat(3), 1)


def test_batches_are_normalised_and_evaluation_is_not_cropped_at_random(tmp_path):
    write_files(tmp_path, FILES)
    data, transform = open_dataset(tmp_path, size=16), Preprocess(0.5, 0.25, mirror=True)
    loader = Loader(data, 10, transform, train=True, random_resized_crop=True)
    ((x, labels),), ((rows, raw),) = loader, loader.raw_batches(0)
    expected = (raw.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    plain, mirrored = ((x - y).abs().amax((1, 2, 3)) < 1e-5 for y in (expected, expected.flip(3)))
    assert (plain ^ mirrored).all()
    assert 0 < mirrored.sum() < 10
    assert labels.tolist() == data.labels[rows].tolist()
    ((_, raw),) = Loader(data, 10, random_resized_crop=True).raw_batches(0)
    assert_same_array(raw.numpy(), data[:])


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (None, {}, "needs a size"),
        (8, {"in_memory": True}, "Leave out in_memory"),
        (8, {"random_resized_crop": 224}, "must be True, or"),
        (8, {"random_resized_crop": (1, 0.5)}, "must be True, or"),
        (8, {"random_resized_crop": (224, 224)}, "must be True, or"),
    ],
)
def test_crops_that_cannot_be_made_are_refused(tmp_path, size, options, message):
    write_files(tmp_path, FILES)
    options = {"train": True, "random_resized_crop": True} | options
    with pytest.raises(ValueError, match=message):
        Loader(open_dataset(tmp_path, size=size), **options)


@pytest.mark.parametrize(("ranks", "steps"), [(1, 7), (3, 2), (8, 0)])
def test_drop_last_gives_every_rank_full_batches(ranks, steps):
    data = open_dataset(random_images(50, 8, 8, 3), labels=np.arange(50))
    options = {"train": True, "drop_last": True, "world_size": ranks}
    loaders = [Loader(data, 7, rank=rank, **options) for rank in range(ranks)]
    epochs = [[labels.tolist() for x in loaders for _, labels in x] for _ in range(2)]
    assert [len(loader) for loader in loaders] == [steps] * ranks
    assert [len(batch) for batch in epochs[0]] == [7] * steps * ranks
    first, second = ({row for batch in epoch for row in batch} for epoch in epochs)
    assert len(first) == 7 * steps * ranks
    assert first != second or not steps


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataloader_transforms_photos_of_mixed_sizes(tmp_path, workers):
    write_files(tmp_path, FILES)
    data = open_dataset(tmp_path)
    transform = transforms.Compose([transforms.ToTensor(), transforms.CenterCrop(20)])
    batches = DataLoader(data.with_labels(transform), 4, num_workers=workers)
    x, labels = map(torch.cat, zip(*batches, strict=True))
    assert torch.equal(x, torch.stack([transform(decoded(FILES[id]).copy()) for id in data.ids]))
    assert labels.tolist() == [0] * 5 + [1] * 5
