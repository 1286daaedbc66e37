import json
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
from helpers import frames_encoded, pixel_model, random_images, run_python, snapshot, stored_images
from PIL import Image
from sources import encoded, picture, write, write_files
from tables import CLASSES, datasets, photos, pixels
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from pylatent import Loader, PylatentError, extract, open_dataset, verify, wrap_module


class Mapped(torch.utils.data.Dataset):
    def __init__(self, values, transform):
        self.values, self.transform = list(values), transform

    def __len__(self):
        return len(self.values)

    def __getitem__(self, number):
        return self.transform(self.values[number])


def image(seed, height=4, width=4):
    return Image.fromarray(random_images(height, width, 3, seed=seed))


def run(source, out, **options):
    return extract(source, pixel_model(), out, quiet=True, **options)


def images_of(store):
    return list(stored_images(store).values())


def test_a_list_of_paths_keeps_its_order_and_follows_its_files(tmp_path):
    paths = [write(tmp_path / f"{n % 2}/{n}.png", picture(n)) for n in range(5)]
    store = run(paths[3::-1], out := tmp_path / "out", labels=list("baba"))
    assert list(store.ids) == list(map(str, paths[3::-1]))
    assert (store.manifest["classes"], list(store["labels"])) == (["a", "b"], [1, 0, 1, 0])
    write(paths[1], picture(9))
    store = run(np.array(list(map(str, paths))), out)
    assert (images_of(store), frames_encoded(store)) == (pixels([0, 9, 2, 3, 4]), 2)
    verify(store, paths, pixel_model())
    with pytest.raises(PylatentError, match=r"0\.png.*`prune=True`"):
        run(paths[1:], out)
    with pytest.raises(PylatentError, match=r"0\.png: is in the list more than once"):
        open_dataset(paths * 2)
    with pytest.raises(PylatentError, match=rf"^{tmp_path}/gone\.png: is missing"):
        run([*paths, tmp_path / "gone.png"], out)


def test_every_form_of_item_gives_what_its_file_gives(tmp_path):
    originals = [image(seed, 9 + seed, 20 - seed) for seed in range(8)]
    originals += [originals[0].convert("L"), Image.fromarray(random_images(7, 6, 4))]
    files = [write(tmp_path / f"{n}.png", encoded(x)) for n, x in enumerate(originals)]
    to_tensor, to_bytes = transforms.ToTensor(), transforms.PILToTensor()
    forms = [Image.Image.copy, np.asarray, to_tensor, to_bytes, encoded]
    items = [form(x) for form, x in zip(forms, originals, strict=False)]
    items += [files[5], str(files[6]), Image.open(files[7]), *map(to_tensor, originals[8:])]
    expected = open_dataset(tmp_path, size=6)[:]
    for wrap in lambda x: x, lambda x: (x, 3), lambda x: {"label": 3, "photo": x}:
        data = open_dataset(Mapped(items, wrap), size=6)
        assert np.array_equal(data[:], expected)
    assert (data.labels.tolist(), data.ids[:2]) == ([3] * 10, ["0", "1"])
    for rows, images in Loader(data, 4, train=True, in_memory=False).raw_batches(0):
        assert np.array_equal(images, expected[rows])
    model = wrap_module(torch.nn.AvgPool2d(4), 16)
    store = extract(items, model, tmp_path / "out", fit="buckets", bucket_step=4, quiet=True)
    assert store["original_size"][:].tolist() == [[x.height, x.width] for x in originals]


def test_the_other_values_of_an_item_become_columns(tmp_path):
    def item(seed):
        values = {"image": image(seed), "text": f"n° {seed}", "label": torch.tensor(seed)}
        values |= {"score": seed / 4, "pose": torch.full((2,), seed), "tags": ["a"] * seed}
        return values | {"boxes": np.ones((seed, 4), int), "handle": object()}

    store = run(Mapped(range(3), item), tmp_path)
    got = {name: store[name][2] for name in store.label_fields}
    assert [json.loads(got.pop(name)) for name in ("tags", "boxes")] == [["a"] * 2, [[1] * 4] * 2]
    assert got.pop("pose").tolist() == [2, 2]
    assert got == {"labels": 2, "caption": "n° 2", "score": 0.5}
    assert [entry["examples"] for entry in store.manifest["ignored"].values()] == [["handle"]]
    assert open_dataset([(image(0), "a cat")]).columns["caption"].tolist() == ["a cat"]
    pair = [{"photo": image(0), "edges": image(1)}]
    with pytest.raises(PylatentError, match=r"several images: 'photo', 'edges'.*`key`"):
        open_dataset(pair)
    assert open_dataset(pair, key="edges")[:].tolist() == pixels([1])


def test_a_rerun_encodes_just_the_items_that_changed(tmp_path):
    source = Mapped(range(300), lambda seed: (image(seed % 1000), seed // 1000))
    opened = open_dataset(source)
    assert frames_encoded(run(opened, tmp_path)) == 300
    assert frames_encoded(run(source, tmp_path)) == 0
    source.values[277], source.values[5] = 500, 1005  # another image, and another label
    with pytest.raises(PylatentError, match=r"5: .*changed.*\n277: .*changed"):
        verify(tmp_path, opened, pixel_model())
    store = run(opened, tmp_path)
    assert (frames_encoded(store), store["labels"][5]) == (1, 1)
    source.values += [600, 601]
    store = run(source, tmp_path)
    assert frames_encoded(store) == 2
    assert images_of(store) == pixels(seed % 1000 for seed in source.values)
    verify(store, source, pixel_model())


def test_reordered_items_are_encoded_again_and_others_are_refused(tmp_path):
    run(Mapped(range(4), image), tmp_path)
    assert images_of(run(Mapped([3, 2, 1, 0], image), tmp_path)) == pixels([3, 2, 1, 0])
    before = snapshot(tmp_path)
    with pytest.raises(PylatentError, match=r"another source.*`overwrite=True`"):
        run(Mapped(range(10, 14), image), tmp_path)
    with pytest.raises(PylatentError, match="`prune=True`"):
        run(Mapped([3, 1], image), tmp_path)
    assert snapshot(tmp_path) == before
    assert images_of(run(Mapped([3, 1], image), tmp_path, prune=True)) == pixels([3, 1])


def test_a_bad_item_fails_alone_and_ranks_share_the_rest(tmp_path):
    def item(seed):
        return {1: None, 2: b"text"}.get(seed, image(seed)), 1 // (seed - 3) * 0

    with pytest.raises(PylatentError, match=r"item 1: .*None.*\nitem 2: .*\nitem 3: .*ZeroDiv"):
        run(Mapped(range(6), item), tmp_path / "a")
    for share in "0/2", "1/2":
        store = run(Mapped(range(6), item), tmp_path / "b", share=share, allow_skips=True)
    assert stored_images(store) == dict(zip("045", pixels([0, 4, 5]), strict=True))


def test_items_reach_workers_by_pickle():
    data = open_dataset(Mapped([2, 1], image))
    assert pickle.loads(pickle.dumps(data))[:].tolist() == pixels([2, 1])


_OWN = random.Random(0)


@pytest.mark.parametrize(
    "transform",
    [
        transforms.RandomHorizontalFlip(),
        transforms.RandomGrayscale(1e-9),
        lambda x: x.rotate(90 * _OWN.randrange(4)),
        lambda x: (x, _OWN.choice(["a cat", "a pet"])),
    ],
)
def test_a_random_dataset_is_refused_before_anything_is_stored(tmp_path, transform):
    with pytest.raises(PylatentError, match=r"item \d: .*Take random transforms out"):
        run(Mapped(map(image, range(3)), transform), tmp_path / "out", allow_skips=True)
    assert not (tmp_path / "out").exists()


def test_a_random_item_outside_the_sample_fails_and_seeded_items_do_not(tmp_path):
    def item(seed):
        torch.manual_seed(seed)
        return transforms.RandomHorizontalFlip()(image(_OWN.getrandbits(30) if seed == 1 else seed))

    with pytest.raises(PylatentError, match=r"^item 1: is not the same each time[^\n]*$"):
        run(Mapped(range(100), item), tmp_path)


def test_normalised_tensors_are_never_taken_for_pixels():
    bright = [Image.fromarray(random_images(5, 6, 3) | 128)]
    halves = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    with pytest.raises(PylatentError, match=r"normalises its images.*`pixel_range`"):
        open_dataset(Subset(Mapped(bright, halves), [0]))
    assert np.array_equal(open_dataset(Mapped(bright, halves), pixel_range="-1,1")[0], bright[0])
    with pytest.raises(PylatentError, match=r"item 0: .*outside 0 to 1.*normalised"):
        open_dataset([halves(image(0, 5, 6))])
    with pytest.raises(PylatentError, match=r"\(3, 4, 4\).*`layout`"):
        open_dataset(small := [transforms.ToTensor()(image(0))])
    assert open_dataset(small, layout="CHW")[:].tolist() == pixels([0])


def test_torchvisions_image_folder_gives_its_own_rows_and_classes(tmp_path):
    root = tmp_path / "pets"
    write_files(root, {f"{'cat' if n < 3 else 'dog'}/{n * 5}.png": picture(n) for n in range(5)})
    mirrored = ImageFolder(root, transforms.functional.hflip)
    for number, source in enumerate(
        [ImageFolder(root), Subset(ImageFolder(root), [4, 1]), mirrored]
    ):
        store = run(source, tmp_path / str(number))
        assert images_of(store) == [np.asarray(x).tolist() for x, _ in source]
        assert list(store["labels"]) == [label for _, label in source]
        assert store.manifest["classes"] == ["cat", "dog"]
        assert store.ids[0].endswith(".png") == (source is not mirrored)


def test_a_hugging_face_dataset_is_read_in_its_present_order(tmp_path):
    data = photos(range(9))
    chosen = data.shuffle(seed=1).filter(lambda text: text != "n° 4", input_columns="text")
    for number, source in enumerate([chosen.with_format("torch"), chosen.select([3, 3, 0])]):
        store, rows = run(source, tmp_path / str(number)), list(source.with_format(None))
        assert images_of(store) == [np.asarray(row["image"]).tolist() for row in rows]
        assert list(store["caption"]) == [row["text"] for row in rows]
        assert list(store["labels"]) == [row["label"] for row in rows]
        assert store.manifest["classes"] == CLASSES
        verify(store, source, pixel_model())
    assert images_of(run(data, tmp_path / "0")) == pixels(range(9))
    edited = data.map(lambda text: {"text": text + "!"}, input_columns="text")
    store = run(edited, tmp_path / "0")
    assert (frames_encoded(store), store["caption"][4]) == (0, "n° 4!")


def test_a_hugging_face_transform_and_mode_are_applied():
    def mirror(batch):
        return batch | {"image": list(map(transforms.functional.hflip, batch["image"]))}

    data = open_dataset(photos([1, 2]).with_transform(mirror))
    assert np.array_equal(data[:], np.array(pixels([1, 2]))[:, :, ::-1])
    assert (data.classes, data.labels.tolist()) == (CLASSES, [0, 1])
    grey = open_dataset(photos([1]).cast_column("image", datasets.Image(mode="L")))
    assert np.array_equal(grey[0], image(1).convert("L").convert("RGB"))


def test_the_files_that_a_users_own_dataset_names_are_read_and_watched(tmp_path):
    paths = [str(write(tmp_path / f"{n}.png", picture(n))) for n in range(2)]
    data = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    run(data, tmp_path / "out")
    shutil.copy(paths[0], paths[1])
    assert images_of(run(data, tmp_path / "out")) == pixels([0, 0])


def test_what_cannot_be_a_source_gets_a_remedy(tmp_path):
    remedies = [
        (datasets.DatasetDict({"test": photos([0])}), r"source\['test'\]"),
        (photos([0]).to_iterable_dataset(), "without streaming"),
        (DataLoader([image(0)]), r"loader\.dataset"),
        (tmp_path.glob("*"), "Make a list"),
        (image(0), "Put it in a list"),
    ]
    for source, remedy in remedies:
        with pytest.raises(TypeError, match=remedy):
            run(source, tmp_path)
    with pytest.raises(PylatentError, match="the list is empty"):
        open_dataset([])


def test_other_sources_import_neither_pyarrow_nor_datasets(tmp_path):
    write(tmp_path / "a.png", picture(0))
    code = (
        "import sys, pylatent; file = sys.argv[1] + '/a.png'\n"
        "for source in sys.argv[1], [file], [(file, 1)]: pylatent.open_dataset(source)[0]\n"
        "print(sorted({'pyarrow', 'datasets', 'torchvision'} & sys.modules.keys()))"
    )
    assert run_python(code, tmp_path).strip() == "[]"
