"""PEFT's trainable tokens, as peft writes and reads them."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from support.models import random_reference, reference_logits, saved_logits
from support.token_rows import in_peft, tokens_with_rows, with_rows

import ane_train
from ane_train.formats import export

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def saved_by_peft(folder, indices, tied, size=320, edit=None):
    random_reference(tie_word_embeddings=tied).save_pretrained(folder / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    torch.manual_seed(0)
    base.resize_token_embeddings(size, mean_resizing=False)
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], trainable_token_indices=indices)
    adapted = peft.get_peft_model(base, config).eval()
    with torch.no_grad():
        if edit:
            edit(base)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.normal_(0, 0.1)
    adapted.save_pretrained(folder / "adapter")
    return adapted


@pytest.mark.parametrize(
    "indices, tied, size",
    [
        ([200, 7], True, 320),
        ([200, 7], False, 320),
        ({"embed_tokens": [7, 321], "lm_head": [7, 321]}, True, 322),
        ({"embed_tokens": [322, 7], "lm_head": [320]}, False, 328),
        ([320, 321], False, 322),
    ],
    ids=str,
)
def test_pefts_adapter_gives_pefts_logits(tmp_path, indices, tied, size):
    adapted = saved_by_peft(tmp_path, indices, tied, size)
    model, tokens = ane_train.load(tmp_path / "adapter"), tokens_with_rows() % size
    model.save(tmp_path / "merged")
    expected = reference_logits(adapted, tokens)
    np.testing.assert_allclose(saved_logits(tmp_path / "merged", tokens), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["gemma4_text", "gpt2"])
def test_peft_reads_the_rows_of_tables_with_other_names(tmp_path, kind):
    reference, model = with_rows(tmp_path / "base", kind)
    export(model, tmp_path / "adapter", "peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", attn_implementation="eager")
    base.resize_token_embeddings(323, mean_resizing=False)
    loaded, tokens = peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), tokens_with_rows()
    expected = reference_logits(in_peft(reference, model), tokens)
    np.testing.assert_allclose(reference_logits(loaded, tokens), expected, atol=1e-4)
    ane_train.load(tmp_path / "adapter").save(tmp_path / "merged")
    np.testing.assert_allclose(saved_logits(tmp_path / "merged", tokens), expected, atol=1e-3)


def test_a_whole_table_that_was_trained_is_not_dropped_in_silence(tmp_path):
    saved_by_peft(tmp_path, [320], False, 321, edit=lambda base: base.lm_head.weight[5].add_(0.1))
    with pytest.raises(ane_train.Error, match=r'holds a whole lm_head\.weight.*allow="partial-adapter"'):
        ane_train.load(tmp_path / "adapter")


@pytest.mark.parametrize(
    "indices, message",
    [
        ([7], "misshapen"),
        (None, "unexpected"),
        ([7, 7], "different tokens"),
        ([7, -1], "different tokens"),
        ([7, 330], "no row .* for the new token 320"),
        ([7, 10**15], "vocab_size"),
        (["a", 1], "must list token ids"),
        ({"norm": [1, 2]}, "no table of tokens"),
        ({"embed_tokens": [7, 8], "lm_head": [7, 9]}, "tied to"),
    ],
    ids=str,
)
def test_ids_that_do_not_fit_the_rows_are_refused(tmp_path, indices, message):
    saved_by_peft(tmp_path, [7, 8], True)
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"trainable_token_indices": indices}))
    with pytest.raises(ane_train.Error, match=f"adapter_.*{message}"):
        ane_train.load(tmp_path / "adapter")
