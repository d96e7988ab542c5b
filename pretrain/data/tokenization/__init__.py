"""This package loads, trains, describes and runs tokenizers. It imports transformers on first use."""

from pretrain.data.tokenization.encoder import BatchTokenizer, Encoded
from pretrain.data.tokenization.extension import extend_tokenizer
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.data.tokenization.saving import save_tokenizer
from pretrain.data.tokenization.spelling import spellings
from pretrain.data.tokenization.training import train_tokenizer
from pretrain.data.tokenization.truncation import shortened, shortened_input
from pretrain.data.tokenization.vocabulary import Vocabulary, first_changed_token, tokenizer_fingerprint
