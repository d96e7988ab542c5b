"""A tokenizer is loaded from a hub name or a folder, even one that holds nothing but a vocabulary."""

import json
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from pretrain import hub

_USUAL_NAMES = {
    "pad_token": ("<pad>", "[pad]", "<|pad|>", "<|padding|>"),
    "unk_token": ("<unk>", "[unk]", "<|unk|>"),
    "mask_token": ("<mask>", "[mask]", "<|mask|>"),
    "cls_token": ("[cls]", "<cls>", "<s>"),
    "sep_token": ("[sep]", "<sep>", "</s>"),
    "bos_token": ("<s>", "<bos>", "[bos]", "<|begin_of_text|>", "<|startoftext|>"),
    "eos_token": ("</s>", "<eos>", "[eos]", "<|end_of_text|>", "<|endoftext|>"),
}
_SENTENCEPIECE_FILES = (
    "spiece.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spm.model",
    "tokenizer.model",
)
_EXTRA_SPACES = Regex(r"\A▁+|▁+\z|(?<=▁)▁+")
_BRACKETED = re.compile(r"\[.+\]|<.+>")


def load_tokenizer(name: str, flag: str = "--tokenizer") -> Any:
    """Load a tokenizer by hub name or from a folder. Messages name `flag` as the one that gave it."""
    remedy = "give a hub name or a folder with tokenizer.json, vocab.txt, spiece.model, or vocab.json with merges.txt"
    if flag == "--tokenizer":
        remedy += ", or train a tokenizer on the data with --new_tokenizer bpe"
    return hub.load(name, _from_pretrained, what=f"{flag} {name}".strip(), remedy=remedy)


def _from_pretrained(name: str, **options: Any) -> Any:
    import transformers

    if Path(name, "hparams.json").is_file() and Path(name, "tokenizer").is_dir():  # a run
        name = str(Path(name, "tokenizer"))
    class_name, inferred = _describe_folder(Path(name)) if Path(name).is_dir() else ("AutoTokenizer", {})
    tokenizer = getattr(transformers, class_name).from_pretrained(name, **options, **inferred)
    # Given a model's config.json and no vocabulary, transformers makes one up from the special tokens.
    if not tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys() - {"▁"}:
        raise ValueError("it has no vocabulary")
    if tokenizer.is_fast:
        model = tokenizer.backend_tokenizer.model
        unknown = getattr(model, "unk_token", None)
        if type(model).__name__ in ("WordPiece", "WordLevel") and model.token_to_id(unknown) is None:
            raise ValueError(f"its vocabulary lacks the unknown token {unknown}")
    if "vocab_file" in inferred and class_name != "AutoTokenizer":
        _follow_spacing(tokenizer.backend_tokenizer, inferred["vocab_file"])
    return tokenizer


def _follow_spacing(backend: Any, sentencepiece_file: str) -> None:
    """Add SentencePiece's dummy prefix and its removal of extra spaces, which transformers 5.17 drops."""
    from sentencepiece import SentencePieceProcessor

    if backend.pre_tokenizer is not None:
        return
    spaced = SentencePieceProcessor(model_proto=Path(sentencepiece_file).read_bytes()).normalize("a  b")
    if "▁▁" not in spaced:
        backend.normalizer = normalizers.Sequence([backend.normalizer, normalizers.Replace(_EXTRA_SPACES, "")])
    if spaced.startswith("▁"):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), decoders.Strip(left=1)])


def _describe_folder(folder: Path) -> tuple[str, dict[str, Any]]:
    """Choose a class and its arguments. Where the folder names no class, its files decide, not its model's type."""
    model_config = _read_json(folder / "config.json")
    settings = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    sentencepiece_file = next((folder / name for name in _SENTENCEPIECE_FILES if (folder / name).is_file()), None)
    # This comes first, because transformers takes a damaged file for one of tiktoken's.
    pieces = _read_pieces(sentencepiece_file) if sentencepiece_file and not _has_other_vocabulary(folder) else []
    if settings.get("tokenizer_class") or settings.get("auto_map") or model_config.get("tokenizer_class"):
        return "AutoTokenizer", {}
    if (folder / "tokenizer.json").is_file():
        class_name, found = _describe_tokenizer_json(_read_json(folder / "tokenizer.json"))
    elif (folder / "vocab.txt").is_file() and (not model_config or "[UNK]" in _read_lines(folder / "vocab.txt")):
        class_name, found = _describe_wordpiece(_read_lines(folder / "vocab.txt"))
        if "do_lower_case" in settings:
            del found["strip_accents"]
    elif pieces:
        class_name, found = _describe_sentencepiece(pieces, model_config.get("model_type"))
        found["vocab_file"] = str(sentencepiece_file)
    elif model_config:
        return "AutoTokenizer", {}
    elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        class_name, found = _describe_byte_level_bpe(_read_json(folder / "vocab.json"))
    else:
        raise ValueError("it holds no whole set of tokenizer files")
    return class_name, {key: value for key, value in found.items() if key not in settings}


def _describe_tokenizer_json(state: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    model = state["model"]
    tokens = list(model["vocab"]) if isinstance(model["vocab"], dict) else [piece for piece, _ in model["vocab"]]
    added = [token["content"] for token in state.get("added_tokens", [])]
    found = _roles(tokens) | _roles(added)
    unknown = model.get("unk_token") if model.get("unk_id") is None else tokens[model["unk_id"]]
    if unknown in tokens:
        found["unk_token"] = unknown
    if state.get("padding") and state["padding"]["pad_token"] in (*tokens, *added):
        found["pad_token"] = state["padding"]["pad_token"]
    return "PreTrainedTokenizerFast", found


def _describe_wordpiece(tokens: list[str]) -> tuple[str, dict[str, Any]]:
    text = "".join(token for token in tokens if not _BRACKETED.fullmatch(token))
    decomposed = unicodedata.normalize("NFD", text)
    has_accents = decomposed != text or any(unicodedata.category(character) == "Mn" for character in set(text))
    vocab = {token: id_ for id_, token in enumerate(tokens)}
    # A repeated line would leave a gap, and the library would then give an added token an id that is taken.
    vocab |= {f"[repeated{id_}]": id_ for id_, token in enumerate(tokens) if vocab[token] != id_}
    casing = {"do_lower_case": text == text.lower(), "strip_accents": not has_accents}
    return "BertTokenizer", {"vocab": vocab, "mask_token": None} | casing | _roles(tokens)


def _describe_byte_level_bpe(tokens: Collection[str]) -> tuple[str, dict[str, Any]]:
    if "Ġ" not in tokens:
        raise ValueError("its vocab.json is not byte level, and no tokenizer_config.json says what it is")
    found: dict[str, Any] = dict.fromkeys(_USUAL_NAMES) | _roles(tokens)
    if found["mask_token"]:
        found["mask_token"] = AddedToken(found["mask_token"], lstrip=True, normalized=False, special=True)
    return "RobertaTokenizer" if found["cls_token"] and found["sep_token"] else "GPT2Tokenizer", found


def _describe_sentencepiece(pieces: list[str], model_type: str | None) -> tuple[str, dict[str, Any]]:
    from transformers import CONFIG_MAPPING, TOKENIZER_MAPPING

    if model_type in CONFIG_MAPPING:
        usual = TOKENIZER_MAPPING.get(CONFIG_MAPPING[model_type], None)
        if usual is None or usual.vocab_files_names.get("vocab_file", "").endswith(".model"):
            return "AutoTokenizer", {}  # the model's own class knows how it renumbers the pieces
    found: dict[str, Any] = _roles(pieces)
    if {"cls_token", "sep_token"} <= found.keys():
        sep, cls = ((found[role], pieces.index(found[role])) for role in ("sep_token", "cls_token"))
        found["post_processor"] = processors.BertProcessing(sep, cls)
    return "PreTrainedTokenizerFast", found


def _has_other_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "vocab.txt"))


def _read_pieces(path: Path) -> list[str]:
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor()
        model.load_from_serialized_proto(path.read_bytes())
        return [model.id_to_piece(id_) for id_ in range(len(model))]
    except RuntimeError:
        raise ValueError(f"{path.name} is not a whole SentencePiece model") from None


def _roles(tokens: Collection[str]) -> dict[str, str]:
    """Find the special tokens among `tokens` by their usual names in either case."""
    bracketed = {token.lower(): token for token in reversed(list(tokens)) if _BRACKETED.fullmatch(token)}
    found = {role: [bracketed[name] for name in names if name in bracketed] for role, names in _USUAL_NAMES.items()}
    # BERT's Chinese vocabulary has a stray <S>, which is no start token without its other half.
    if "</s>" not in bracketed:
        found = {role: [token for token in matches if token.lower() != "<s>"] for role, matches in found.items()}
    return {role: matches[0] for role, matches in found.items() if matches}


def _read_lines(path: Path) -> list[str]:
    try:
        # Not splitlines: some vocabularies have U+2028 as a token.
        return [line.rstrip(" \t") for line in path.read_text("utf-8-sig").removesuffix("\n").split("\n")]
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8") from None


def _read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing file counts as an empty one."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} is not a JSON object")
    return content
