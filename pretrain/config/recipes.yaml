# What --recipe expands to: `common`, then the architecture's part, then its part for the optimizer.
# In each, `flags`, then the model size's entry. scaling.py then fits the rate, weight decay and batch to the run.
fast:
  common:
    flags:
      arch: modernbert
      dropout: 0
      mask_prob: 0.3
      frequency_bias: true
      attention_window: 2
      sampled_vocabulary: 4096
      tokens_per_batch: 2048
      optimizer: muon
      lr: 2.0e-3
      lr_schedule: wsd
      warmup: 0.06
      decay_fraction: 0.4
      adam_beta2: 0.98
      weight_decay: 0.01
    # From here on the layers outweigh the vocabulary, so sampling it gains little.
    base: {sampled_vocabulary: null}
    large: {sampled_vocabulary: null}
  # Adam stays on the first plateau at this rate. The decay keeps the weights from growing without end.
  # The causal phase gets this pair off the plateau, so a narrow window adds nothing.
  modernbert with muon:
    flags:
      lr: 6.0e-3
      weight_decay: 0.1
      attention_window: null
      rescale_export: true
      causal_fraction: 0.25
      duplicate_token_weight: 0.4
  # Post-LayerNorm models diverge at the pre-LayerNorm learning rate.
  roberta: &post_norm
    flags: {optimizer: adam, lr: 5.0e-4}
  bert: *post_norm
  eurobert:
    flags: {frequency_bias: false}
  gpt2:
    flags: {frequency_bias: false, attention_window: null}
  # With --init_from, this part stands alone.
  init_from:
    flags:
      dropout: 0
      mask_prob: 0.3
      tokens_per_batch: 2048
      lr: 1.0e-4  # the usual rate for continued pretraining; it is not tuned
      lr_schedule: wsd
      warmup: 0.06
      decay_fraction: 0.4
      adam_beta2: 0.98
      weight_decay: 0.01
    # A cut model has much to learn again. Muon beats Adam on it, and half or twice this rate does as well.
    shrink: {optimizer: muon, lr: 1.0e-3}
