import pytest
import torch
import transformers

from pretrain.backend.muon import orthogonalised
from pretrain.backend.shards import SavedState
from pretrain.model import packed_model
from pretrain.model.loading import hf_models
from pretrain.model.packed_model import PackedModel
from pretrain.train import train
from tests.jobs import tiny


@pytest.mark.parametrize("rank", [1, 5, 32])
@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (96, 32)])
def test_fp32_is_near_the_plain_iteration_in_fp64(shape, rank):
    torch.manual_seed(0)
    matrix = torch.randn(shape[0], rank) @ torch.logspace(0, -3, rank).diag() @ torch.randn(rank, shape[1])
    found, exact = orthogonalised(matrix, torch.float32), orthogonalised(matrix, torch.float64)
    assert (found - exact).norm() < 1e-3 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_singular_values_end_near_one(dtype):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalised(7 * torch.randn(64, 16), dtype).float())
    assert values.min() > 0.6 and values.max() < 1.3


def test_no_gradient_gives_no_update():
    assert not orthogonalised(torch.zeros(8, 32), torch.float32).any()


@pytest.fixture
def untied(tmp_path):
    source = train(**tiny(tmp_path, "first", ds_config="zero1", num_iterations=1)) / "model"
    model = transformers.AutoModelForMaskedLM.from_pretrained(source)
    model.config.tie_word_embeddings = False
    hf_models.new_model(model.config).save_pretrained(source)
    flags = {"dataset": "sample", "max_seq_length": 48, "ds_config": "zero1", "optimizer": "muon", "eval_every": 0}
    return flags | {"init_from": source, "checkpoint_dir": tmp_path, "num_iterations": 1}


def test_an_untied_head_goes_to_adam_but_a_stored_run_keeps_its_optimizer(untied, monkeypatch):
    def has_muon(run, step):
        by_muon = SavedState(run / f"global_step{step}").by_muon()
        assert "lm_head.dense.weight" in by_muon
        return "lm_head.decoder.weight" in by_muon

    assert not has_muon(train(**untied), 1)
    with monkeypatch.context() as patch:
        patch.setattr(packed_model, "_output_weight", lambda model: None)  # as releases up to 0ff9a9e had it
        stored = train(**untied)
    assert has_muon(train(load_checkpoint_dir=stored, num_iterations=2), 2)


def test_a_classifiers_output_layer_is_no_matrix_of_muons():
    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    classifier, bare = (
        PackedModel(x(config)).matrices for x in (transformers.BertForSequenceClassification, transformers.BertModel)
    )
    assert [f"bert.{name}" for name in bare] == classifier
