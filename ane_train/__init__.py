"""Train and fine-tune Llama- and Qwen-style transformers on the Apple Neural Engine."""

from ane_train.errors import Error

__all__ = ["Error"]
