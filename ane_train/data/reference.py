"""The log-probabilities that DPO's reference model gave the replies of a data set."""

import hashlib
from dataclasses import dataclass

import numpy as np

from ane_train.errors import Error


@dataclass(frozen=True, eq=False)
class Reference:
    """A log-probability for each row. It is found by the row's content, however the rows are batched."""

    keys: np.ndarray  # int64, sorted
    logprobs: np.ndarray  # float64

    @classmethod
    def of_rows(cls, keys: np.ndarray, logprobs: np.ndarray) -> "Reference":
        unique, firsts = np.unique(keys, return_index=True)
        return cls(unique, logprobs[firsts])

    def look_up(self, tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """For each row; 0 for one that is padding."""
        keys, has_reply = row_keys(tokens, mask), mask.any(axis=1)
        places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        if (self.keys[places] != keys)[has_reply].any():
            raise Error("the run's reference log-probabilities were computed for other data")
        return self.logprobs[places] * has_reply


def row_keys(tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A hash of each row up to its last target. Runs store these, so the rule is part of their format."""
    digests = []
    for ids, counts in zip(tokens.astype("<i4"), map(np.ndarray.tobytes, mask), strict=True):
        end = counts.rfind(1) + 1
        digests.append(hashlib.blake2b(ids[: end + 1].tobytes() + counts[:end], digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<i8")
