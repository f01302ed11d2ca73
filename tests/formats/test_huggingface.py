import numpy as np
import pytest
from support.models import KINDS, load_reference, random_reference, reference_logits, saved_logits

TOKENS = np.random.default_rng(0).integers(0, 320, (2, 40))


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_model_gives_the_same_logits(kind, tmp_path):
    reference = random_reference(kind)
    load_reference(reference, tmp_path / "in").save(tmp_path / "out")
    np.testing.assert_array_equal(saved_logits(tmp_path / "out", TOKENS), reference_logits(reference, TOKENS))
