"""What a stored model becomes under another vocabulary, length or size, and what a student learns from."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from pretrain import UsageError
from pretrain.config.checks import architecture_names
from pretrain.config.flags import AdaptationFlags
from pretrain.data.tokenization import train_tokenizer
from pretrain.model.adaptation.calibration import Calibration
from pretrain.model.adaptation.distilbert import as_bert
from pretrain.model.adaptation.distillation import Student, Teacher
from pretrain.model.adaptation.modules import Role, matrix_of, roles_of
from pretrain.model.adaptation.positions import with_length
from pretrain.model.adaptation.pruning import pruned
from pretrain.model.adaptation.sizes import with_sizes
from pretrain.model.adaptation.source import converted, first_model
from pretrain.model.adaptation.vocabulary import with_vocabulary
from pretrain.model.loading import hf_models
from pretrain.model.loading.pretrained import StoredModel
from tests.data.tokenization.conftest import ENGLISH
from tests.model.test_parity import assert_same, batch_for, loss_and_gradients, make, padded

ARCHS = architecture_names()
PRE_NORM = ("modernbert", "eurobert", "gpt2")
TEXT = "the value of the object"


@pytest.fixture(autouse=True)
def little_calibration(monkeypatch):
    monkeypatch.setattr("pretrain.model.adaptation.pruning._RANKING_TOKENS", 1000)
    monkeypatch.setattr("pretrain.model.adaptation.pruning._FITTING_TOKENS", 2000)
    monkeypatch.setattr("pretrain.model.adaptation.calibration._BIAS_TARGETS", 100)


@pytest.fixture(scope="module")
def wordpiece():
    return train_tokenizer(ENGLISH[:300], "wordpiece", 500)


def calibration(stock, tokenizer):
    sequences = (batch_for(stock, tokenizer, [length]) for length in itertools.cycle(range(90, 120)))
    return Calibration(sequences, np.ones(len(tokenizer), np.int64))


def moved(stock, old, new, length=512):
    return converted(stock.eval(), old, new, length, lambda: calibration(stock, new), "The model")


@torch.no_grad()
def hidden(stock, tokenizer, text=TEXT):
    return stock.eval().base_model(torch.tensor([tokenizer.encode(text)])).last_hidden_state


@torch.no_grad()
def log_probs(stock, batch):
    inputs = padded(batch, stock.config.pad_token_id)
    scores = stock.eval()(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    return scores[inputs["attention_mask"].bool()][batch.predicted].log_softmax(-1)


def other_model(kind, tokenizer, **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(tokenizer)}
    sizes |= {"hidden_dim": 48} if kind == "distilbert" else {"intermediate_size": 48}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes, pad_token_id=1, initializer_range=0.2, **settings)
    return hf_models.new_model(config)


@pytest.mark.parametrize("arch", [*ARCHS, "distilbert", "electra"])
def test_text_of_kept_tokens_is_read_as_before_under_another_kind_of_tokenizer(arch, tokenizer, wordpiece):
    stock = make(arch, tokenizer) if arch in ARCHS else other_model(arch, tokenizer)
    stock.get_input_embeddings().weight.data[tokenizer.pad_token_id] = 0.5
    new = moved(stock, tokenizer, wordpiece)
    # The pad id goes from 1 to 0, and RoBERTa's positions with it.
    assert (new.config.vocab_size, new.config.pad_token_id, hf_models.longest_input(new.config)) == (500, 0, 512)
    assert_same(hidden(new, wordpiece, "the a the"), hidden(stock, tokenizer, " the a the"), 0)
    old_rows, new_rows = (x.get_output_embeddings().weight.data for x in (stock, new))
    assert new_rows.data_ptr() == new.get_input_embeddings().weight.data_ptr() and (new_rows[0] == 0.5).all()
    word = max((x for x in wordpiece.get_vocab() if x.isalpha()), key=lambda x: len(tokenizer.tokenize(f" {x}")))
    spelling = tokenizer.encode(f" {word}", add_special_tokens=False)
    assert len(spelling) > 1
    assert_same(new_rows[wordpiece.convert_tokens_to_ids(word)], old_rows[spelling].mean(0))
    if arch not in ("gpt2", "eurobert"):
        old_bias, new_bias = (x.get_output_embeddings().bias for x in (stock, new))
        assert new_bias[wordpiece.convert_tokens_to_ids("the")] == old_bias[tokenizer.convert_tokens_to_ids("Ġthe")]


def test_roberta_gets_a_second_token_type_for_a_tokenizer_that_marks_pairs(tokenizer, wordpiece):
    bert = transformers.BertTokenizer(vocab=wordpiece.get_vocab())
    new, pair = moved(make("roberta", tokenizer), tokenizer, bert), bert("the", "value", return_tensors="pt")
    assert pair["token_type_ids"].max() == 1
    assert_same(new(**pair).logits, new(pair["input_ids"]).logits, 0)


def test_an_unfamiliar_model_that_counts_positions_from_its_pad_id_keeps_it(tokenizer, wordpiece):
    config = transformers.MPNetConfig(max_position_embeddings=514, num_hidden_layers=1)
    with pytest.raises(UsageError, match="counts its positions from its pad id"):
        with_vocabulary(config, tokenizer, wordpiece, "The model")


@pytest.mark.parametrize("arch", ["bert", "roberta", "gpt2", "distilbert"])
def test_tiled_positions_leave_short_texts_as_they_were(arch, tokenizer):
    stock = make(arch, tokenizer) if arch in ARCHS else other_model(arch, tokenizer)
    longer = moved(stock, tokenizer, tokenizer, 1090)
    assert hf_models.longest_input(longer.config) == (1090 if arch in ARCHS else 1152)
    assert_same(hidden(longer, tokenizer), hidden(stock, tokenizer), 0)
    with torch.no_grad():
        embedded = longer(torch.full((1, 1090), 7), output_hidden_states=True).hidden_states[0][0]
    assert torch.equal(embedded[512:1024], embedded[:512]) and not torch.equal(embedded[0], embedded[1])


def test_the_rotary_base_grows_in_the_global_layers_alone(tokenizer):
    stock = make("modernbert", tokenizer)
    longer = moved(stock, tokenizer, tokenizer, 2048)
    old, new = (x.model.rotary_emb for x in (stock, longer))
    slower = old.full_attention_inv_freq / new.full_attention_inv_freq
    assert (float(slower[0]), float(slower[-1])) == pytest.approx((1, 4))
    assert torch.equal(old.sliding_attention_inv_freq, new.sliding_attention_inv_freq)


def test_relative_positions_are_not_extended():
    config = transformers.DebertaV2Config(num_hidden_layers=1, position_biased_input=False, relative_attention=True)
    assert with_length(config, 1024, "The model") == config
    with pytest.raises(UsageError, match="has neither"):
        with_length(transformers.RoFormerConfig(num_hidden_layers=1), 2048, "The model")


def test_distilbert_is_the_same_model_as_a_bert(tokenizer):
    stock = other_model("distilbert", tokenizer)
    batch = batch_for(stock, tokenizer)
    assert_same(log_probs(as_bert(stock), batch), log_probs(stock, batch))


@pytest.mark.parametrize("arch", ARCHS)
def test_fewer_layers_are_the_first_ones_as_they_were(arch, tokenizer):
    stock = make(arch, tokenizer)
    cut = pruned(stock, with_sizes(stock.config, {"num_layers": 2}, "The model"), calibration(stock, tokenizer))
    last_norms = ("ln_f", "final_norm", "norm.")  # which are fitted to the source's output
    own = {name: x for name, x in cut.base_model.state_dict().items() if not name.startswith(last_norms)}
    assert_same(own, {name: stock.base_model.state_dict()[name] for name in own}, 0)
    assert not any(".2." in name for name in own)
    fitted = likeness(cut, stock, tokenizer)
    if arch == "eurobert":  # its random layers each change the stream more, so the unfitted norm sets the floor
        cut.base_model.norm.load_state_dict(stock.base_model.norm.state_dict())
        assert fitted > likeness(cut, stock, tokenizer)
    else:
        assert fitted > 0.8


@pytest.mark.parametrize("arch", ARCHS)
def test_idle_feed_forward_channels_are_the_ones_that_go(arch, tokenizer):
    stock = make(arch, tokenizer)
    for name in (name for name, role in roles_of(stock).items() if role is Role.FF_OUT):
        matrix_of(stock.get_submodule(name))[:, ::3] = 0
    cut = pruned(stock, with_sizes(stock.config, {"ff_dim": 32}, "The model"), calibration(stock, tokenizer))
    assert_same(hidden(cut, tokenizer), hidden(stock, tokenizer), 2e-3)


def with_spare_room(stock, heads):
    """Leave a quarter of each layer idle, and keep the residual stream within a slanted half of its space."""
    basis = torch.linalg.qr(torch.cat([torch.ones(32, 1), torch.randn(32, 16)], 1)).Q[:, 1:]
    within, roles = basis @ basis.T, roles_of(stock)
    for name, module in stock.requires_grad_(False).named_modules():
        role = roles.get(name)
        if isinstance(module, torch.nn.Embedding):
            module.weight.copy_(module.weight @ within)
        elif isinstance(module, torch.nn.LayerNorm):
            module.reset_parameters()
        elif role in (Role.ATTENTION_OUT, Role.FF_OUT):
            matrix_of(module).copy_(within @ matrix_of(module))
            matrix_of(module)[:, slice(8, 16) if role is Role.ATTENTION_OUT and heads == 3 else slice(0, None, 4)] = 0
        elif role is Role.HEAD:  # in the linear range of its activation, which is all that a narrower head keeps
            module.weight.mul_(0.1)
        if role and getattr(module, "bias", None) is not None:
            module.bias.copy_(module.bias @ within if role in (Role.ATTENTION_OUT, Role.FF_OUT) else 0 * module.bias)
    return stock


@pytest.mark.parametrize(("arch", "heads"), [*((arch, 3) for arch in ARCHS), ("bert", 4), ("gpt2", 4)])
def test_a_narrower_model_predicts_like_a_source_that_had_room_to_spare(arch, heads, tokenizer):
    stock = with_spare_room(make(arch, tokenizer), heads)
    config = with_sizes(stock.config, {"h_dim": 24, "num_heads": heads}, "The model")
    assert hf_models.size_flags(config) == {"num_layers": 3, "num_heads": heads, "h_dim": 24, "ff_dim": 36}
    cut = pruned(stock, config, calibration(stock, tokenizer))
    # The tied embedding shows the basis, which must hold all of the stream, and in which the layers must agree.
    old, new = (x.get_input_embeddings().weight.detach() for x in (stock, cut))
    assert new.norm() > 0.999 * old.norm()
    found, wanted = (states(x, tokenizer) for x in (cut, stock))
    assert F.cosine_similarity((found @ new.T).flatten(), (wanted @ old.T).flatten(), 0) > 0.92
    # A masked model's head has an activation and a norm, which no rotation passes through unharmed.
    assert likeness(cut, stock, tokenizer) > (0.9 if arch == "gpt2" else 0.7)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_channels_that_stay_take_over_from_their_copies(arch, tokenizer):
    stock = make(arch, tokenizer).requires_grad_(False)
    for name, role in roles_of(stock).items():
        module = stock.get_submodule(name)
        if role is Role.FF_IN:  # 24 copies of two channels, so that both are among any 32
            for values in (matrix_of(module), *([] if module.bias is None else [module.bias])):
                for half in values.split(48):
                    half.copy_(half[torch.arange(48) % 2])
    cut = pruned(stock, with_sizes(stock.config, {"ff_dim": 32}, "The model"), calibration(stock, tokenizer))
    found, wanted = (states(x, tokenizer) for x in (cut, stock))
    assert (found - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("arch", PRE_NORM)
def test_a_cut_has_weights_of_their_first_size_unless_its_layers_are_whole(arch, tokenizer, tmp_path):
    stock = make(arch, tokenizer)
    stock.save_pretrained(tmp_path)
    stored, auto_class = StoredModel(str(tmp_path)), f"AutoModelFor{'Causal' if arch == 'gpt2' else 'Masked'}LM"
    configs = [with_sizes(stock.config, sizes, "The model") for sizes in ({"ff_dim": 32}, {"num_layers": 2})]
    cut, whole = (first_model(stored, auto_class, x, tokenizer, lambda: calibration(stock, tokenizer)) for x in configs)
    assert max(x.std() for x in feed_forward_outputs(cut)) < 3 * stock.config.initializer_range
    assert likeness(cut, pruned(stock, configs[0], calibration(stock, tokenizer)), tokenizer) > 0.999
    assert torch.equal(feed_forward_outputs(whole)[0], feed_forward_outputs(stock)[0])


@pytest.mark.parametrize("arch", PRE_NORM)
def test_the_last_layer_does_not_grow_to_the_size_of_those_that_are_dropped(arch, tokenizer):
    stock = make(arch, tokenizer)
    feed_forward_outputs(stock)[-1].mul_(1000)
    config = with_sizes(stock.config, {"num_layers": 2, "ff_dim": 32}, "The model")
    first, last = feed_forward_outputs(pruned(stock, config, calibration(stock, tokenizer)))
    assert last.norm() < 5 * first.norm()


def feed_forward_outputs(model):
    return [matrix_of(model.get_submodule(name)) for name, role in roles_of(model).items() if role is Role.FF_OUT]


@torch.no_grad()
def states(model, tokenizer):
    """Return how the last hidden states of many tokens differ from their mean."""
    ids = torch.from_numpy(batch_for(model, tokenizer, [100] * 4).ids).view(4, -1)
    found = model.eval().base_model(ids).last_hidden_state.flatten(0, 1)
    return found - found.mean(0)


def likeness(model, source, tokenizer):
    """Correlate what the two say of each token in each context, apart from how common they take it to be."""
    batch = batch_for(source, tokenizer)
    scores = (log_probs(x, batch) for x in (model, source))
    return F.cosine_similarity(*((x - x.mean(0) - x.mean(1, keepdim=True) + x.mean()).flatten() for x in scores), 0)


def test_sizes_that_can_not_be_cut_are_refused(tokenizer):
    refusals = {
        "needs a size": ("bert", {}),
        "--num_layers 4 can't be cut": ("bert", {"num_layers": 4}),
        "not a multiple": ("bert", {"h_dim": 22, "num_heads": 4}),
        "heads of 16 channels.*try --h_dim 16 --num_heads 2": ("bert", {"h_dim": 16, "num_heads": 1}),
        "rotary heads of 8": ("modernbert", {"h_dim": 16, "num_heads": 4}),
    }
    for message, (arch, sizes) in refusals.items():
        with pytest.raises(UsageError, match=message):
            with_sizes(make(arch, tokenizer).config, sizes, "The model")
    with pytest.raises(UsageError, match="as its --teacher"):
        with_sizes(transformers.ElectraConfig(), {"num_layers": 1}, "The model")


@pytest.mark.parametrize(
    ("arch", "taught_by"), [("roberta", "distilbert"), ("modernbert", "electra"), ("gpt2", "gpt2")]
)
def test_a_students_gradient_is_that_of_the_stock_classes(arch, taught_by, tokenizer, tmp_path):
    source = make(taught_by, tokenizer, 0.5) if taught_by in ARCHS else other_model(taught_by, tokenizer)
    source.resize_token_embeddings(len(tokenizer) + 8, mean_resizing=False)
    for part in (source, tokenizer):
        part.save_pretrained(tmp_path)
    stock = make(arch, tokenizer)
    for weight in stock.parameters():
        weight.data *= 0.5
    batch, flags = batch_for(stock, tokenizer), AdaptationFlags(teacher=str(tmp_path), teacher_weight=0.75)
    auto_class = "AutoModelForCausalLM" if arch == "gpt2" else "AutoModelForMaskedLM"
    student = Student(stock, Teacher(flags, stock.config, auto_class, 512))
    found = loss_and_gradients(stock, student(batch) / batch.num_targets)

    inputs = padded(batch, stock.config.pad_token_id, arch == "gpt2")
    output = stock(**inputs)
    scores = output.logits[inputs["attention_mask"].bool()][batch.predicted]
    soft = F.cross_entropy(scores, log_probs(source, batch)[:, : len(tokenizer)].softmax(-1))
    assert_same(found, (output.loss.detach(), loss_and_gradients(stock, 0.25 * output.loss + 0.75 * soft)[1]))

    nothing = replace(batch, predicted=batch.predicted[:0], targets=batch.targets[:0])
    loss, gradients = loss_and_gradients(stock, student(nothing))
    assert loss == 0 and not any(gradient.any() for gradient in gradients.values())
