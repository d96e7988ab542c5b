"""Run as a script under any version of transformers, this saves the ids and logits of each model folder."""

import sys
from pathlib import Path

import torch
import transformers

TEXTS = [
    "we saw the incomprehensibly old cat near Rome, a very old dog. " * 2,
    " Café  长江 don't\n",
    "a <mask> [MASK] <gene> b",
]


@torch.no_grad()
def outputs(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = {"inputs": [dict(tokenizer(*texts)) for texts in (*zip(TEXTS), TEXTS[1:])]}
    found["specials"] = sorted(tokenizer.all_special_ids), tokenizer.mask_token_id, tokenizer.pad_token_id
    if (folder / "config.json").exists():
        (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
        model = getattr(transformers, name).from_pretrained(folder).eval()
        inputs = {"input_ids": tokenizer.encode(TEXTS[0], truncation=True, return_tensors="pt")}
        inputs |= {"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {}
        found["logits"] = model(**inputs)[0]
    return found


if __name__ == "__main__":
    output, *folders = map(Path, sys.argv[1:])
    torch.save((transformers.__version__, [outputs(folder) for folder in folders]), output)
