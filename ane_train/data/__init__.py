"""From text, examples and token files to batches."""

from ane_train.data.dataset import Batch, Dataset
from ane_train.data.in_memory import as_sources
from ane_train.data.opening import open_dataset
from ane_train.data.rules import RULES_VERSION
from ane_train.data.tokenizer import StreamDecoder, Tokenizer

__all__ = ["RULES_VERSION", "Batch", "Dataset", "StreamDecoder", "Tokenizer", "as_sources", "open_dataset"]
