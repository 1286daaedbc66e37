"""The formats, one file each. docs/architecture.md says how to add one."""

from . import cifar, dsprites, hdf5, mnist, npy, npz, pt, rollouts, svhn, tfrecords
from .episodes import hdf5_episodes, lerobot, videos
from .images import collection
from .tables import format as tables

# Each is offered the files that those above it left. Images come early, as they may be
# millions, but after tables, which may name them.
FORMATS = [
    lerobot.LEROBOT,
    tables.PARQUET,
    tables.ARROW,
    collection.IMAGES,
    mnist.MNIST,
    cifar.CIFAR10,
    cifar.CIFAR100,
    cifar.IMAGENET,
    svhn.SVHN,
    tfrecords.TFRECORDS,
    dsprites.DSPRITES,
    rollouts.ROLLOUTS,
    npz.NPZ,
    npy.NPY,
    hdf5_episodes.HDF5_EPISODES,
    hdf5.HDF5,
    videos.VIDEO,
    pt.PT,
    collection.WEBDATASET,
]
