"""Whole jobs of a pooled head: training, resuming, predicting, scoring and the export."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from support import tuning_jobs
from support.encoders import save_tokenizer
from support.runs import At, assert_same_training, evaluation, report

import ane_train
from ane_train.cli.main import main

FILLER = ["my", "is", "where", "the", "was", "query"]
CLASSES = {"card": "Lost card", "money": "refund", "bank": "10"}
QUICK = {"lr": 0.01, "device": "emulator", "quiet": True}


def tickets(count, seed=0):
    pick = random.Random(seed)
    words = [pick.choice(list(CLASSES)) for _ in range(count)]
    texts = [" ".join([*pick.choices(FILLER, k=pick.randint(2, 5)), word]) for word in words]
    return [{"text": text, "category": CLASSES[word]} for text, word in zip(texts, words, strict=True)]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    shape = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "initializer_range": 0.15,
    }
    torch.manual_seed(0)
    transformers.BertModel(
        transformers.BertConfig(vocab_size=18, max_position_embeddings=32, **shape)
    ).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


@pytest.fixture(scope="module")
def run(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    pd.DataFrame(tickets(120)).to_csv(folder / "tickets.csv")
    flags = ["--model", encoder, "--data", folder / "tickets.csv", "--out", folder / "run", "--lr", 0.01]
    assert main(["finetune", "--epochs", "3", "--device", "emulator", *map(str, flags)]) == 0
    return folder / "run"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported_logits(model, *texts):
    shutil.rmtree("export", ignore_errors=True)
    model.save("export")
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained("export")
    inputs = transformers.AutoTokenizer.from_pretrained("export")(*texts, padding=True, return_tensors="pt")
    return loaded(**inputs).logits.detach(), loaded.config


def test_a_small_encoder_trains_every_weight_and_predicts_as_its_export_does(run, capsys):
    model, new = ane_train.load(run), tickets(12, seed=1)
    assert model.adapter is None and report(run)["val_accuracy"] == 1
    pd.DataFrame(new).to_csv("new.csv", index=False)
    capsys.readouterr()
    assert main(["predict", "--model", str(run), "--data", "new.csv"]) == 0
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(each["text"], each["prediction"]) for each in answers] == [tuple(each.values()) for each in new]
    logits, config = exported_logits(model, [each["text"] for each in new])
    ours = [[each["probabilities"][name] for name in config.id2label.values()] for each in answers]
    np.testing.assert_allclose(ours, logits.softmax(1), atol=2e-3)
    assert ane_train.predict(model, [new[0]["text"]])[0]["prediction"] == new[0]["category"]


def test_eval_scores_the_held_out_examples_as_the_run_did(run):
    found = evaluation("--model", run, "--confusion-matrix", "matrix.png")
    assert found["loss"] == pytest.approx(report(run)["model_val_loss"], abs=1e-3)
    assert found["accuracy"] == found["macro_f1"] == 1 and found["classes"].keys() == set(CLASSES.values())
    assert Image.open("matrix.png").width > 200


def test_a_class_that_training_never_saw(run, encoder, caplog):
    data = [*tickets(3, seed=1), {"text": "late", "category": "delay"}]
    found = ane_train.evaluate(run, data)
    assert (found["accuracy"], found["unknown_classes"], found["loss"]) == (0.75, ["delay"], None)
    assert "never trained on the class 'delay'" in caplog.text
    with pytest.raises(ane_train.Error, match="knows none of the data's classes"):
        ane_train.evaluate(run, data[-1:])
    with pytest.raises(ane_train.Error, match=r"training never sees \('delay'.*line 4"):
        ane_train.finetune(encoder, tickets(30), eval_data=data, **QUICK)


def test_more_training_keeps_the_classes_that_a_model_has(run):
    texts, data = (
        [each["text"] for each in tickets(9, seed=1)],
        [{"text": "late", "label": "delay"}, *tickets(1)],
    )
    model = ane_train.finetune(run, data, steps=1, **QUICK | {"lr": 0})
    assert model.config.pooling.labels == ("10", "Lost card", "refund", "delay")
    torch.testing.assert_close(
        exported_logits(model, texts)[0][:, :3], exported_logits(ane_train.load(run), texts)[0]
    )


def test_a_text_past_the_models_positions_is_cut_only_with_consent(run, encoder):
    data = [*tickets(9), {"text": "card " * 40, "category": "refund"}]
    for job in (ane_train.predict, ane_train.evaluate, ane_train.finetune):
        with pytest.raises(ane_train.Error, match=r'only 32 tokens.*line 10 has 42.*allow="truncation"'):
            job(run, data)
    cut, whole = ane_train.predict(run, ["card " * 40, "card " * 30], allow=["truncation"])
    assert cut["probabilities"] == pytest.approx(whole["probabilities"], abs=1e-3)


def test_the_wrong_model_for_a_job_is_told_what_to_do(encoder, run, refusal):
    tuning_jobs.save_base(Path("writer"))
    pd.DataFrame(tickets(5)).to_csv("new.csv")
    assert "knows no classes" in refusal(["predict", "--model", encoder, "--data", "new.csv"])
    assert "--loss classify" in refusal(["predict", "--model", "writer", "--data", "new.csv"])
    assert "is for a model that writes text" in refusal(
        ["finetune", "--model", encoder, "--data", "new.csv", "--loss", "sft"]
    )
    assert "for --loss classify" in refusal(["eval", "--model", run, encoder])


def jobs():
    records = tickets(48)
    return {
        "classify": records,
        "contrastive": [{"anchor": each["text"], "positive": each["text"].split()[-1]} for each in records],
        "reward": [{"prompt": each["text"], "chosen": "my money", "rejected": "late"} for each in records],
    }


@pytest.mark.parametrize(
    ("loss", "extra"),
    [
        ("classify", {"lora_rank": 2}),
        ("contrastive", {"batch_size": 12, "mini_batch_size": 1}),
        ("reward", {}),
    ],
)
def test_a_run_resumes_exactly_on_the_records_that_it_holds(encoder, loss, extra, tmp_path):
    pd.DataFrame(jobs()[loss]).to_csv("data.csv")
    options = QUICK | extra | {"steps": 6, "eval_every": 6, "save_every": 0}
    ane_train.finetune(encoder, "data.csv", out="whole", **options)
    ane_train.finetune(encoder, "data.csv", out="broken", callbacks=[At(3)], **options)
    shutil.copytree("broken", "unsaved", ignore=shutil.ignore_patterns("step-*"))
    pd.DataFrame(jobs()[loss][1:]).to_csv("data.csv")
    with pytest.raises(ane_train.Error, match="changed data"):
        ane_train.finetune(encoder, "data.csv", out="broken", resume=True, **options)
    (tmp_path / "data.csv").unlink()
    for name in ("broken", "unsaved"):
        assert main(["finetune", "--resume", "--out", name]) == 0
        assert_same_training(tmp_path / name, tmp_path / "whole")
    assert evaluation("--model", "whole")["objective"] == loss


def test_numbers_keep_their_unit_in_the_export(encoder):
    prices = {"Lost card": 250_000.0, "refund": 410_000.5, "10": 90_000.0}
    data = [{"text": each["text"], "price": prices[each["category"]]} for each in tickets(100)]
    model = ane_train.finetune(encoder, data, epochs=6, **QUICK)
    ours = [each["prediction"] for each in ane_train.predict(model, data[:9])]
    np.testing.assert_allclose(ours, [each["price"] for each in data[:9]], atol=25_000)
    np.testing.assert_allclose(
        ours, exported_logits(model, [each["text"] for each in data[:9]])[0][:, 0], rtol=3e-3
    )
    assert ane_train.evaluate(model, data)["pearson"] > 0.99


def test_several_classes_and_a_reranker(encoder):
    tagged = [
        {"text": each["text"], "tags": sorted({"my", "card"} & set(each["text"].split()))}
        for each in tickets(150)
    ]
    model = ane_train.finetune(encoder, tagged, epochs=6, **QUICK)
    assert [sorted(each["prediction"]) for each in ane_train.predict(model, tagged[:20])] == [
        e["tags"] for e in tagged[:20]
    ]
    passages = [
        {"query": e["text"], "passage": word, "label": int(word == "money")}
        for e in tickets(30)
        for word in CLASSES
    ]
    model = ane_train.finetune(encoder, passages, epochs=5, **QUICK)
    assert ane_train.evaluate(model, passages)["mrr_at_10"] == 1
    ours = [each["prediction"] for each in ane_train.predict(model, [("my", "money"), ("money", "card")])]
    model.save("export")
    np.testing.assert_allclose(
        ours, CrossEncoder("export").predict([("my", "money"), ("money", "card")]), atol=2e-3
    )


def test_a_reward_models_rows_hold_both_of_a_pair_of_long_texts(encoder):
    data = [{"prompt": "late " * (20 + n % 8), "chosen": "my card", "rejected": "money"} for n in range(12)]
    assert ane_train.finetune(encoder, data, steps=1, **QUICK).report["status"] == "finished"


def test_a_contrastive_batch_needs_only_the_memory_of_a_piece(encoder, monkeypatch):
    monkeypatch.setenv("ANE_TRAIN_MEMORY_GB", "0.3")
    model = ane_train.finetune(encoder, jobs()["contrastive"], batch_size=4096, steps=1, **QUICK)
    assert model.report["examples"] == 4096


def test_recall_is_that_of_sentence_transformers_on_the_export(encoder):
    pick = random.Random(0)
    documents = sorted({" ".join(sorted(pick.sample([*FILLER, *CLASSES], 3))) for _ in range(30)})
    data = [{"anchor": each["text"], "positive": pick.choice(documents)} for each in tickets(60)]
    model = ane_train.finetune(encoder, data, steps=2, **QUICK)
    model.save("export")
    relevant = {
        each["anchor"]: {e["positive"] for e in data if e["anchor"] == each["anchor"]} for each in data
    }
    corpus = {each["positive"]: each["positive"] for each in data}
    theirs = InformationRetrievalEvaluator({key: key for key in relevant}, corpus, relevant)(
        SentenceTransformer("export")
    )
    ours = ane_train.evaluate(model, data, device="gpu")
    for name in ("recall@1", "recall@10", "mrr@10"):
        assert ours[name.replace("@", "_at_")] == pytest.approx(theirs[f"cosine_{name}"])


def test_a_decoder_writes_its_label_unless_it_is_asked_for_a_head():
    tuning_jobs.save_base(Path("writer"))
    writer = ane_train.finetune("writer", tickets(30), steps=2, out="writes", sample_tokens=0, **QUICK)
    found = evaluation("--model", "writes")
    assert writer.config.pooling is None and found["accuracy"] == found["exact_match"] and found["classes"]
    ane_train.finetune("writer", tickets(100), loss="classify", epochs=3, out="head", **QUICK)
    model = ane_train.load("head")
    assert model.adapter and model.base_config.pooling is None
    assert ane_train.evaluate(model, tickets(20, seed=1))["accuracy"] == 1


def test_a_reward_model_reads_a_chat_as_its_template_writes_it():
    tuning_jobs.save_base(Path("writer"))
    model = ane_train.finetune("writer", jobs()["reward"], loss="regress", epochs=1, **QUICK)
    assert model.report["val_reward_accuracy"] == 1
    model.save("export")
    chat = [{"role": "user", "content": "where"}, {"role": "assistant", "content": "my money"}]
    inputs = transformers.AutoTokenizer.from_pretrained("export").apply_chat_template(
        chat, return_tensors="pt"
    )
    reward = transformers.AutoModelForSequenceClassification.from_pretrained("export")(**inputs).logits.item()
    for record in ({"messages": chat}, {"prompt": "where", "completion": "my money"}):
        assert ane_train.predict(model, [record])[0]["prediction"] == pytest.approx(reward, abs=0.02)


def test_a_trainer_fits_a_head_to_its_data(encoder):
    with ane_train.Trainer(ane_train.load(encoder), seq_len=32, batch_size=4, accum=1, lr=0.01) as trainer:
        assert trainer.fit(tickets(100), epochs=3, pack=True).report["val_accuracy"] == 1


def test_a_run_that_learns_nothing_or_diverges_says_so(encoder, caplog):
    ane_train.finetune(encoder, tickets(60), steps=2, **QUICK | {"lr": 0})
    assert "no more than always answering" in caplog.text
    with pytest.raises(ane_train.Error, match="diverged"):
        ane_train.finetune(encoder, tickets(60), steps=20, **QUICK | {"lr": 30})


def test_an_empty_text_keeps_its_place_and_gets_no_class(run, caplog):
    answers = ane_train.predict(run, ["my card", " ", {"text": None}, "my money"])
    assert [each["prediction"] for each in answers] == ["Lost card", None, None, "refund"]
    assert "2 empty texts" in caplog.text
    assert ane_train.predict(run, [""]) == [{"text": "", "prediction": None, "probabilities": {}}]


def test_messages_name_the_run_and_not_its_base(run, encoder, refusal, caplog):
    pd.DataFrame([*tickets(3), {"text": "late", "category": "delay"}]).to_csv("new.csv")
    assert f"{run} gives a text a class" in refusal(["generate", "--model", run, "--prompt", "my"])
    assert f"{run} gives a text a class" in refusal(["embed", "--model", run, "--data", "new.csv"])
    assert "for --loss classify" in refusal(["eval", "--model", encoder, run, "--data", "new.csv"])
    ane_train.evaluate(run, "new.csv")
    assert f"{run} was never trained" in caplog.text


def test_predict_never_answers_for_a_part_of_what_was_meant(run, encoder):
    with pytest.raises(ane_train.Error, match=r"give \[text\]"):
        ane_train.predict(run, "where is my card?")
    with pytest.raises(ane_train.Error, match=r"preference pair.*completion"):
        ane_train.predict(run, jobs()["reward"])
    assert len(ane_train.predict(run, jobs()["reward"][:2], columns=["completion=chosen"])) == 2
    judged = [{"query": e["text"], "passage": "money", "label": n % 2} for n, e in enumerate(tickets(12))]
    ane_train.finetune(encoder, judged, steps=1, out="reranker", **QUICK)
    with pytest.raises(ane_train.Error, match="only one is read"):
        ane_train.predict("reranker", [{"query": "my card", "doc": "money"}])


@pytest.mark.parametrize(("bias", "is_logit"), [(-6.0, True), (0.5, False)])
def test_a_rerankers_logits_are_scored_as_probabilities(encoder, bias, is_logit):
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(encoder, num_labels=1)
    theirs.classifier.weight.data *= 0.1
    theirs.classifier.bias.data.fill_(bias)
    theirs.save_pretrained("reranker")
    save_tokenizer(Path("reranker"))
    judged = [{"query": "my card", "passage": word, "label": int(word == "card")} for word in CLASSES]
    outputs = torch.tensor([each["prediction"] for each in ane_train.predict("reranker", judged)])
    errors = (outputs.sigmoid() if is_logit else outputs) - torch.tensor([1, 0, 0])
    assert ane_train.evaluate("reranker", judged)["mean_error"] == pytest.approx(
        errors.abs().mean().item(), abs=1e-3
    )
