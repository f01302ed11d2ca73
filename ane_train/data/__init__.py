"""From text, JSON and token files to batches."""

from ane_train.data.dataset import Batch, Dataset, open_dataset
from ane_train.data.tokenizer import StreamDecoder, Tokenizer

__all__ = ["Batch", "Dataset", "StreamDecoder", "Tokenizer", "open_dataset"]
