"""Face data sets and their loader. Nothing here needs a deep-learning framework."""

from mpsoftmax.face.data.dataset import Dataset, from_arrays
from mpsoftmax.face.data.decode import DamagedImage, decode_image
from mpsoftmax.face.data.formats import open_dataset
from mpsoftmax.face.data.loader import Batch, Loader

__all__ = [
    "Batch",
    "DamagedImage",
    "Dataset",
    "Loader",
    "decode_image",
    "from_arrays",
    "open_dataset",
]
