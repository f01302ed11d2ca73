"""Models, adapters and tokenizers in other programs' formats."""

from ane_train.formats.exports.exporting import EXPORT_FORMATS, check_exportable, export
from ane_train.formats.loading import (
    load,
    peek_config,
    peek_storage,
    peek_tokenizer,
    read_adapter,
    read_tokenizer,
)

__all__ = [
    "EXPORT_FORMATS",
    "check_exportable",
    "export",
    "load",
    "peek_config",
    "peek_storage",
    "peek_tokenizer",
    "read_adapter",
    "read_tokenizer",
]
