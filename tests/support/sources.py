"""Writers of each format, with none of pylatent's code."""

import gzip
import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np
from helpers import random_images
from PIL import Image

from pylatent.datasets.gather import decode_chunk


def write(file, data):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(gzip.compress(data, mtime=0) if file.suffix == ".gz" else data)
    return file


def encoded(image, format="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def idx(array):
    kind = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}[array.dtype.str[1:]]
    header = struct.pack(f">HBB{array.ndim}I", 0, kind, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_mnist(folder, suffix="", separator="-"):
    for seed, (split, count) in enumerate([("train", 12), ("t10k", 5)]):
        images, labels = (
            random_images(count, 28, 28, seed=seed),
            random_images(count, seed=seed) % 10,
        )
        write(folder / f"{split}-images{separator}idx3-ubyte{suffix}", idx(images))
        write(folder / f"{split}-labels{separator}idx1-ubyte{suffix}", idx(labels))


def python2_pickle(value):
    """As cPickle wrote CIFAR: its strings are bytes, and NumPy is under its old name."""

    def ops(value):
        if isinstance(value, str | bytes):
            data = value.encode() if isinstance(value, str) else value
            return b"T" + struct.pack("<i", len(data)) + data
        if isinstance(value, int):
            return b"J" + struct.pack("<i", value)
        if isinstance(value, list | tuple):
            return b"(" + b"".join(map(ops, value)) + (b"l" if isinstance(value, list) else b"t")
        if isinstance(value, dict):
            return b"(" + b"".join(ops(key) + ops(item) for key, item in value.items()) + b"d"
        dtype = (
            b"cnumpy\ndtype\n" + ops(("u1", 0, 1)) + b"R(K\x03U\x01|NNN" + ops(-1) * 2 + b"K\0tb"
        )
        new = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n" + ops((0,)) + b"U\x01btR"
        return new + b"(K\x01" + ops(value.shape) + dtype + b"\x89" + ops(value.tobytes()) + b"tb"

    return pickle.PROTO + b"\x02" + ops(value) + b"."


def cifar_files(classes=10, dumps=python2_pickle):
    """By their paths in the archive."""

    def batch(seed):
        labels = (random_images(4, seed=seed) % classes).tolist()
        labelled = {"labels": labels}
        if classes == 100:
            labelled = {"fine_labels": labels, "coarse_labels": [n // 5 for n in labels]}
        return dumps({"batch_label": "b", "data": random_images(4, 3072, seed=seed), **labelled})

    names = [f"class {number}" for number in range(classes)]
    if classes == 10:
        batches = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
        meta = {"batches.meta": dumps({"label_names": names})}
    else:
        batches, meta = ["train", "test"], {"meta": dumps({"fine_label_names": names})}
    files = {name: batch(seed) for seed, name in enumerate(batches)} | meta
    folder = "cifar-10-batches-py" if classes == 10 else "cifar-100-python"
    return {f"{folder}/{name}": data for name, data in files.items()}


def write_files(folder, files):
    for path, data in files.items():
        write(folder / path, data)


def tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()


def picture(seed, format="PNG"):
    """A 4x4 image. As BMP, all have the same length."""
    return encoded(random_images(4, 4, 3, seed=seed), format)


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def _varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def tfrecord(features):
    """One framed tf.train.Example of bytes, integers and floats."""

    def feature(value):
        if isinstance(value, float):
            return _field(2, _field(1, struct.pack("<f", value)))
        is_bytes = isinstance(value, bytes)
        return _field(1 if is_bytes else 3, _field(1, value if is_bytes else _varint(value)))

    def checked(data):
        crc = _crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    entries = (_field(1, key.encode()) + _field(2, feature(v)) for key, v in features.items())
    payload = _field(1, b"".join(_field(1, entry) for entry in entries))
    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def read_forwards(source, fitting, start=0, step=3, errors=None):
    """As the extractor reads an input. With `errors`, bad rows are put there and left out."""
    parts = []
    with source.open() as read:
        for rows in np.split(np.arange(start, source.rows), range(step, source.rows - start, step)):
            for chunk in read(rows, rows[-1] == source.rows - 1):
                frames, bad, *_ = decode_chunk(source, chunk, fitting)
                if bad and errors is None:
                    raise bad[min(bad)]
                parts.append(frames)
                (errors if bad else {}).update({row: str(error) for row, error in bad.items()})
    return np.concatenate(parts)
