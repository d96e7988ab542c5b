# The first phase of ModernBERT-base (Warner et al., 2024): 1.719 trillion tokens at a constant rate. Give --dataset.
# Source: yamls/modernbert/modernbert-base-pretrain.yaml in https://github.com/AnswerDotAI/ModernBERT
# The original goes on to longer sequences; for a run that ends here, add --lr_schedule wsd.
# It differs in having AdamW with gradient clipping for StableAdamW, no warm-up of the batch size, no dropout after
# attention, and concatenated documents that attend to each other.
# The RoPE base differs too. The source's first phase has 10,000 in every layer. This has 10,000 in the sliding-window
# layers and 160,000 in the global ones, as the published weights do after their later, long-context phase.
arch: modernbert
model_size: base
tokenizer: answerdotai/ModernBERT-base
dropout: 0
max_seq_length: 1024
concatenate: true
mask_prob: 0.3

global_batch_size: 4608
batch_size: 24
num_iterations: 364304

lr: 8.0e-4
lr_schedule: constant
# 3 billion tokens.
warmup: 636
adam_beta1: 0.9
adam_beta2: 0.98
adam_eps: 1.0e-6
# The source's 1e-5 is not multiplied by the learning rate, and this one is.
weight_decay: 0.0125
max_grad_norm: 1.0

checkpoint_every: 4000
ds_config: zero1
