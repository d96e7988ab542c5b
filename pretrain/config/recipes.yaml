# What --recipe expands to: `common`, then the architecture's own part. In each, `flags`, then the model size's entry.
fast:
  common:
    flags:
      arch: modernbert
      dropout: 0
      mask_prob: 0.3
      frequency_bias: true
      attention_window: 2
      lr: 1.0e-3
      lr_schedule: wsd
      warmup: 0.06
      decay_fraction: 0.4
      adam_beta2: 0.98
    base: {lr: 5.0e-4}
    large: {lr: 3.0e-4}
  gpt2:
    flags: {frequency_bias: false, attention_window: null}
