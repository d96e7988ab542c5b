"""An export with rescaled weights computes what the trained model does."""

import pytest
import torch
import transformers

from pretrain import files
from pretrain.model.loading.hf_models import filled_model, new_model
from pretrain.model.loading.rescaling import rescaled
from pretrain.train import train
from tests.jobs import tiny, weights


def size(weight):
    return float(weight.square().mean().sqrt())


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("has_biases", [False, True])
def test_the_function_is_unchanged(has_biases, is_tied):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    biases = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), has_biases)
    config = transformers.ModernBertConfig(**sizes, **tokens, **biases, tie_word_embeddings=is_tied)
    model = transformers.ModernBertForMaskedLM(config).eval()
    for name, weight in model.named_parameters():
        weight.data.normal_(mean=float(name.endswith("norm.weight")), std=0.11)
    config, small = rescaled(config, model.state_dict())
    export = transformers.ModernBertForMaskedLM(config).eval()
    export.load_state_dict(small)
    ids = torch.randint(1, 50, (2, 12))
    torch.testing.assert_close(export(ids).logits, model(ids).logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(export.model(ids).last_hidden_state, model.model(ids).last_hidden_state)
    assert size(small["model.layers.1.mlp.Wi.weight"]) == pytest.approx(0.11 / 4, rel=0.05)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("arch", ["eurobert", "gpt2"])
def test_so_is_that_of_a_model_without_a_head_transform(arch, is_tied):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    own = {"intermediate_size": 48, "attention_bias": True, "mlp_bias": True} if arch == "eurobert" else {}
    model = new_model(transformers.AutoConfig.for_model(arch, **sizes, **tokens, **own, tie_word_embeddings=is_tied))
    for weight in model.parameters():
        weight.data.normal_(std=0.11 if weight.dim() == 2 else 1)
    export = filled_model(*rescaled(model.config, model.state_dict()))
    ids = torch.randint(1, 50, (2, 12))
    torch.testing.assert_close(export.eval()(ids).logits, model.eval()(ids).logits)
    assert all(size(x) == pytest.approx(0.11 / 4, rel=0.1) for x in export.state_dict().values() if x.dim() == 2)


def test_the_recipe_rescales_only_weights_that_have_grown(tmp_path):
    def exports(name, **flags):
        runs = (tiny(tmp_path, f"{name} {x}", recipe="fast", rescale_export=x, **flags) for x in (None, False))
        return [train(**run) for run in runs]

    torch.testing.assert_close(*map(weights, exports("low")), atol=0, rtol=0)
    run, plain = exports("high", lr=0.2)
    name = "model.layers.1.attn.Wqkv.weight"
    factor = size(weights(plain)[name]) / size(weights(run)[name])
    assert factor in (2, 4, 8)
    config = files.read_json(run / "model" / "config.json")
    assert (config["norm_eps"], config["classifier_pooling"]) == (1e-5 / factor**2, "mean")


def test_a_post_norm_model_is_left_as_it_is(tmp_path):
    runs = [train(**tiny(tmp_path, f"{x}", rescale_export=x, lr=0.2, num_iterations=2)) for x in (True, False)]
    torch.testing.assert_close(*map(weights, runs), atol=0, rtol=0)
