# What --model_size expands to. An architecture's own entry takes the place of the common one.
common:  # BERT's published shapes
  tiny: {num_layers: 2, num_heads: 2, h_dim: 128, ff_dim: 512}
  small: {num_layers: 4, num_heads: 8, h_dim: 512, ff_dim: 2048}
  base: {num_layers: 12, num_heads: 12, h_dim: 768, ff_dim: 3072}
  large: {num_layers: 24, num_heads: 16, h_dim: 1024, ff_dim: 4096}
modernbert:
  base: {num_layers: 22, num_heads: 12, h_dim: 768, ff_dim: 1152}
  large: {num_layers: 28, num_heads: 16, h_dim: 1024, ff_dim: 2624}
gpt2:
  large: {num_layers: 36, num_heads: 20, h_dim: 1280, ff_dim: 5120}
