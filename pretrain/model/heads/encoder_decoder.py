"""An encoder gets a decoder with cross-attention, in transformers' EncoderDecoderModel."""

import copy
import math
from typing import Any

import transformers
from torch import Tensor, nn

from pretrain.batch import Batch
from pretrain.experiment import layout
from pretrain.model.architectures import architecture_of
from pretrain.model.heads.seq2seq import Seq2Seq, projecting_only
from pretrain.model.loading import hf_models
from pretrain.model.loading.pretrained import StoredModel
from pretrain.model.packing import PackedBatch, padded, rounded

AUTO_CLASS = "AutoModelForSeq2SeqLM"
NEW_DECODER_POSITIONS = 1024
_MOST_NEW_LAYERS = 6


def has_decoder_class(config: Any) -> bool:
    """Tell whether transformers has a decoder with cross-attention that takes this model's weights."""
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and hasattr(config, "add_cross_attention")


def encoder_decoder_config(config: Any, copies: bool) -> Any:
    """Pair an encoder with its own kind of decoder, or else with a BERT decoder of its width."""
    encoder = copy.deepcopy(config)
    inputs, encoder.architectures = vars(encoder).pop(layout.INPUTS), None
    return transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        encoder,
        copy.deepcopy(encoder) if copies else _new_decoder_config(encoder),
        vocab_size=encoder.vocab_size,
        max_position_embeddings=hf_models.longest_input(encoder),
        **{layout.INPUTS: inputs},
    )


def _new_decoder_config(encoder: Any) -> Any:
    layers, heads, width, ff_dim = hf_models.size_flags(encoder).values()
    config = transformers.BertConfig(
        vocab_size=encoder.vocab_size,
        num_hidden_layers=min(layers, _MOST_NEW_LAYERS),
        num_attention_heads=math.gcd(heads, width),
        hidden_size=width,
        intermediate_size=ff_dim,
        max_position_embeddings=NEW_DECODER_POSITIONS,
        initializer_range=getattr(encoder, "initializer_range", 0.02),
        pad_token_id=None,
    )
    return hf_models.with_dropout(config, next((getattr(encoder, x) for x in hf_models.dropout_keys(encoder)), 0.0))


def warm_start(model: Any, stored: StoredModel, config: Any, copies: bool) -> None:
    """Load the stored model, whose config is `config`, into the encoder and the decoder.

    A new decoder takes only the word embeddings, as in BertSumAbs (Liu and Lapata, 2019). A copy takes the layers and
    the language model's head too (Rothe et al., 2020).
    """
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    has_head = is_masked or copies
    auto_class = "AutoModelForMaskedLM" if is_masked else "AutoModelForCausalLM" if has_head else "AutoModel"
    source = stored.load_for_training(auto_class, config)[0] if has_head else stored.load(auto_class)
    model.encoder.load_state_dict(source.base_model.state_dict(), strict=False)  # it may lack the unused pooler
    own, theirs = model.decoder.get_input_embeddings(), source.get_input_embeddings()
    if copies:
        model.decoder.load_state_dict(source.state_dict(), strict=False)
        for layer in filter(_is_post_norm_decoder_layer, model.decoder.modules()):
            _start_as_identity(layer.crossattention, layer.attention)
    elif own.weight.shape == theirs.weight.shape:
        own.weight.data.copy_(theirs.weight)


def _is_post_norm_decoder_layer(module: nn.Module) -> bool:
    return hasattr(getattr(getattr(module, "crossattention", None), "output", None), "LayerNorm")


def _start_as_identity(cross: Any, own: Any) -> None:
    """Insert BERT's cross-attention without changing what its layer computes (a function-preserving initialisation).

    A fresh one ends in a LayerNorm that would undo the gain and bias which the rest of the layer was trained on.
    """
    cross.self.load_state_dict(own.self.state_dict(), strict=False)
    nn.init.zeros_(cross.output.dense.weight)
    cross.output.LayerNorm.load_state_dict(own.output.LayerNorm.state_dict())
    own.output.LayerNorm.reset_parameters()


class EncoderDecoder(Seq2Seq):
    """Where the encoder has a packed path, training takes it. The decoder runs padded."""

    def lr_group(self, name: str) -> str | None:
        return "decoder" if name.startswith("decoder.") else None

    def flops(self, batch: Batch) -> float:
        """Count six FLOPs for each weight that a token meets, and leave attention's own products out."""
        config, weights = self.hf_model.config, {name: math.prod(self.shapes[name]) for name in self.matrices}
        in_decoder = sum(count for name, count in weights.items() if self.lr_group(name))
        per_target = in_decoder + config.vocab_size * config.decoder.hidden_size
        per_text_token = sum(weights.values()) - in_decoder
        return 6.0 * (per_text_token * (batch.num_tokens - batch.num_targets) + per_target * batch.num_targets)

    def _logits(self, packed: PackedBatch) -> Tensor:
        (texts, continuations), decoder = self._parts(packed), self.hf_model.decoder
        states, mask = self._encoded(texts)
        inputs, indices = padded(continuations, decoder.config)
        with projecting_only(decoder, packed.to_device(indices)):
            return decoder(**inputs, encoder_hidden_states=states, encoder_attention_mask=mask, use_cache=False).logits

    def _encoded(self, texts: PackedBatch) -> tuple[Tensor, Tensor]:
        """Return the encoder's output in padded rows, and their mask."""
        encoder = self.hf_model.encoder
        inputs, indices = padded(texts, encoder.config)
        mask = inputs["attention_mask"]
        if (architecture := architecture_of(encoder.config)) is None:
            return encoder(**inputs).last_hidden_state, mask
        hidden = architecture.encode(encoder, self.pack(rounded(texts.batch)))[: len(indices)]
        rows = hidden.new_zeros(mask.numel(), hidden.shape[1]).index_copy(0, texts.to_device(indices), hidden)
        return rows.unflatten(0, mask.shape), mask

    def _generate(self, texts: PackedBatch, search: Any, is_synced: bool) -> Tensor:
        states, mask = self._encoded(texts)
        outputs = transformers.modeling_outputs.BaseModelOutput(states)
        return self.hf_model.generate(
            encoder_outputs=outputs, attention_mask=mask, generation_config=search, synced_gpus=is_synced
        )
