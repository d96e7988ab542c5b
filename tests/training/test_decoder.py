"""A Llama becomes a stock EuroBERT with the same weights, and starts from what its next-token head knows."""

import pytest
import torch
import transformers

import pretrain
from pretrain import UsageError
from pretrain.data.tokenization import train_tokenizer
from pretrain.model.adaptation.pruning import _ungrouped
from pretrain.model.loading.hf_models import new_model
from pretrain.train import train
from tests.case_runner import run_case
from tests.data.tokenization.conftest import ENGLISH
from tests.jobs import assert_same_run, column, rows, run_cases, tiny, weights
from tests.model.test_parity import assert_same, batch_for, ours, theirs

AUTO = (transformers.AutoModelForMaskedLM, transformers.AutoTokenizer)
FROM_THE_MODEL = dict.fromkeys(("new_tokenizer", "vocab_size", "num_layers", "num_heads", "h_dim", "ff_dim"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Like SmolLM2, it has grouped queries, no mask or pad token, and puts nothing around a text."""
    backend = train_tokenizer(ENGLISH[:300], "bpe", 400).backend_tokenizer
    text = backend.to_str().replace("<mask>", "<one>").replace("<pad>", "<two>")
    backend = type(backend).from_str(text)
    backend.post_processor = None
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=400, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    config.initializer_range = 0.2
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return folder


def flags(llama, folder, name="run", **values):
    return tiny(folder, name, **FROM_THE_MODEL | {"init_from": str(llama), "bidirectional": True} | values)


@pytest.fixture(scope="module")
def untrained(llama, tmp_path_factory):
    return train(**flags(llama, tmp_path_factory.mktemp("untrained"), lr=0, num_iterations=4, eval_every=1))


def test_the_export_is_a_stock_masked_model_with_the_decoders_weights(llama, untrained):
    model = transformers.AutoModelForMaskedLM.from_pretrained(untrained / "model")
    assert type(model).__name__ == "EuroBertForMaskedLM" and model.config.vocab_size == 402
    found = weights(untrained)
    assert_same({name: found[name][: len(x)] for name, x in weights(llama).items()}, weights(llama), 0)
    fill = transformers.pipeline("fill-mask", str(untrained / "model"))
    assert len(fill("the <mask> of the object")) == 5 and fill.tokenizer.pad_token == "<pad>"
    end = fill.tokenizer.eos_token_id
    assert [x == end for x in fill.tokenizer("a", "a").input_ids] == [True, False, True, False, True]


def test_grouped_queries_run_packed_as_stock_does_and_can_be_ungrouped(untrained):
    stock, tokenizer = (x.from_pretrained(untrained / "model") for x in AUTO)
    batch = batch_for(stock, tokenizer)
    loss, gradients = theirs(stock, batch)
    torch.testing.assert_close(ours(stock, batch), (loss, gradients), atol=1e-5, rtol=2e-5)
    assert_same(ours(_ungrouped(stock), batch)[0], loss)


def test_the_first_steps_predict_from_the_position_before_the_mask(llama, untrained, tmp_path):
    assert [[x["step"] for x in rows(untrained, key)] for key in ("val_next_token_loss", "val_loss")] == [
        [0, 1],
        [2, 3, 4],
    ]
    in_place = train(**flags(llama, tmp_path, lr=0, num_iterations=4, next_token_fraction=0))
    found, plain = column(untrained, "loss"), column(in_place, "loss")
    assert found[0] != plain[0] and found[1:] == plain[1:]


@pytest.mark.full
def test_it_is_cut_resumes_and_is_fine_tuned(llama, tmp_path):
    cut = {"shrink": True, "h_dim": 24, "num_layers": 1}
    whole = train(**flags(llama, tmp_path, "whole", **cut))
    assert run_case(flags(llama, tmp_path, **cut, stop_at=2))[0] == 143
    assert_same_run(train(load_checkpoint_dir=tmp_path / "run"), whole)
    assert new_model(transformers.AutoConfig.from_pretrained(whole / "model")).config.num_key_value_heads == 3
    (data := tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"a {x % 2} {x},{x % 2}\n" for x in range(40)))
    tuned = pretrain.finetune(whole, task="classification", dataset=data, epochs=1, checkpoint_dir=tmp_path)
    assert transformers.pipeline("text-classification", tuned["model"])("a 1")[0]["label"] in "01"


@pytest.mark.full
def test_two_ranks_equal_one(llama, tmp_path):
    one = train(**flags(llama, tmp_path, "one"))
    cases = {x: flags(llama, tmp_path, x, ds_config=x, batch_size=4) for x in ("zero0", "zero1", "zero2", "zero3")}
    assert [code for code, _ in run_cases(tmp_path, cases).values()] == [0] * 4
    for name in cases:
        assert_same_run(tmp_path / name, one, 1e-4)


def test_what_it_does_not_suit_is_refused(llama, untrained, tmp_path):
    refusals = {
        "make an encoder of it with .*--bidirectional": {"bidirectional": None},
        "is a eurobert model; drop the flag": {"init_from": str(untrained)},
        "name that with --init_from": {"init_from": None},
        "--next_token_fraction 0": {"teacher": str(untrained)},
    }
    for message, values in refusals.items():
        with pytest.raises(UsageError, match=message):
            train(**flags(llama, tmp_path / "runs", **values))
    assert not (tmp_path / "runs").exists()
