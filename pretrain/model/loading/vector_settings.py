"""A sentence-transformers model's files, which state how its vectors are made, are read and written here."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

from pretrain import files, hub
from pretrain.config.finetune_flags import PromptFlags
from pretrain.errors import UsageError
from pretrain.model.heads.pooling import POOLINGS
from pretrain.model.loading.hf_models import longest_input
from pretrain.model.loading.pretrained import StoredModel

Role = Literal["query", "document"] | None

_MODULES, _MODEL_SETTINGS = "modules.json", "config_sentence_transformers.json"
# Early releases named this file after the architecture.
_EARLY_NAMES = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_SETTINGS = [f"sentence_{name}_config.json" for name in ("bert", *_EARLY_NAMES)]
_FOLDERS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
# By our name, each pooling's switch, which every release reads, and its name in newer ones. Vectors join in this order.
_MODES = {
    "first": ("cls_token", "cls"),
    "max": ("max_tokens", "max"),
    "mean": ("mean_tokens", "mean"),
    "mean_sqrt_len": ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    "weighted_mean": ("weightedmean_tokens", "weightedmean"),
    "last": ("lasttoken", "lasttoken"),
}
_PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
NO_PROMPT = "none"  # as a flag's value
_LEAVES_OUT_THE_PROMPT = "a pooling that leaves out the prompt"
_REMEDY = "mend it"
_HUB_REMEDY = "its vectors may depend on that file, so give the model as a folder, from `hf download --local-dir`"


@dataclass(frozen=True)
class VectorSettings:
    max_length: int
    pooling: str = "mean"  # several are joined by "+"
    lower_case: bool = False
    normalize: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    include_prompt: bool = True  # in the pooling
    truncate_dim: int | None = None
    dimensions: int | None = None  # as --dimensions
    similarity: str = "cosine"
    unsupported: str = ""  # names what only sentence-transformers itself runs

    def prompt(self, role: Role = None) -> str:
        """A model with no prompt for queries or documents gives both its default one."""
        own = {x: next(filter(None, map(self.prompts.get, names)), "") for x, names in _PROMPT_NAMES.items()}
        return own[role] if role and any(own.values()) else self.prompts.get(str(self.default_prompt_name), "")

    def with_prompts(self, flags: PromptFlags) -> "VectorSettings":
        """Let the flags replace the prompts for queries and documents."""
        given = {"query": flags.query_prompt, "document": flags.document_prompt}
        if not any(given.values()):
            return self
        own = {"query": self.prompt("query"), "document": self.prompt("document")}
        own |= {role: "" if text == NO_PROMPT else text for role, text in given.items() if text}
        others = {name: text for name, text in self.prompts.items() if name not in _PROMPT_NAMES["document"]}
        default = "document" if self.default_prompt_name in _PROMPT_NAMES["document"] else self.default_prompt_name
        return self._with(others | own, default if any(own.values()) else None)

    def with_default_prompt(self, text: str) -> "VectorSettings":
        return self._with({"default": "" if text == NO_PROMPT else text}, "default")

    def _with(self, prompts: dict[str, str], default: str | None) -> "VectorSettings":
        unsupported = self.unsupported or _LEAVES_OUT_THE_PROMPT * (not self.include_prompt and any(prompts.values()))
        return replace(self, prompts=prompts, default_prompt_name=default, unsupported=unsupported)


def vector_settings(stored: StoredModel, max_length: int | None) -> VectorSettings:
    """Return what the model's files state, or else the plain mean."""
    if settings := stated_settings(stored, max_length):
        return settings
    stored.require_language_model()
    return VectorSettings(stored.max_length(max_length))


def stated_settings(stored: StoredModel, max_length: int | None = None) -> VectorSettings | None:
    """Read a sentence-transformers model's files. Any other model, such as a cross-encoder, has none."""
    if not (modules := _read_json(stored, _MODULES)):
        return None
    try:
        model = _read_json(stored, _MODEL_SETTINGS) or {}
        is_dense = model.get("model_type", "SentenceTransformer") == "SentenceTransformer"
        return _settings(stored, modules, model, max_length) if is_dense else None
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{stored.what} has broken sentence-transformers files ({error!r}); {_REMEDY}") from None


def require_dense(stored: StoredModel) -> None:
    """Refuse sentence-transformers' other kinds of model, such as a SparseEncoder."""
    if _read_json(stored, _MODULES) and not stated_settings(stored):
        kind = _read_json(stored, _MODEL_SETTINGS)["model_type"]
        raise UsageError(f"{stored.what} is a {kind}, which gives no dense vector for a text; give an embedding model")


def require_bi_encoder(stored: StoredModel, max_length: int | None) -> None:
    """Refuse a model that may have been trained to read both texts of a pair as one input."""
    has_head = any(name.endswith("ForSequenceClassification") for name in stored.config.architectures or ())
    if has_head and len(stored.inputs.get("text_columns", ())) != 1 and not stated_settings(stored):
        raise UsageError(
            f"{stored.what} is a cross-encoder or classifier, which gives scores and no embeddings; score pairs with "
            "`pretrain predict --text_pair_column`, rerank with it as --reranker, or give an embedding model, such "
            "as one from `pretrain finetune --task embedding`"
        )
    require_dense(stored)
    vector_settings(stored, max_length)


def write_vector_settings(folder: Path, settings: VectorSettings, width: int) -> None:
    """Make a stock model's folder one that `SentenceTransformer` loads."""
    kinds = [kind for kind in _FOLDERS if settings.normalize or kind != "Normalize"]
    modules = [
        {"idx": number, "name": str(number), "path": _FOLDERS[kind], "type": f"sentence_transformers.models.{kind}"}
        for number, kind in enumerate(kinds)
    ]
    names = settings.pooling.split("+")
    pooling: dict[str, Any] = {f"pooling_mode_{switch}": name in names for name, (switch, _) in _MODES.items()}
    if names != [name for name in _MODES if name in names]:
        pooling = {"pooling_mode": [_MODES[name][1] for name in names]}
    pooling |= {} if settings.include_prompt else {"include_prompt": False}
    model = {name: getattr(settings, name) for name in ("prompts", "default_prompt_name", "truncate_dim")}
    (folder / _FOLDERS["Pooling"]).mkdir()
    files.write_json(folder / _FOLDERS["Pooling"] / "config.json", {"word_embedding_dimension": width} | pooling)
    files.write_json(
        folder / _SETTINGS[0], {"max_seq_length": settings.max_length, "do_lower_case": settings.lower_case}
    )
    files.write_json(folder / _MODEL_SETTINGS, model | {"similarity_fn_name": settings.similarity})
    files.write_json(folder / _MODULES, modules)


def _settings(
    stored: StoredModel, modules: list[dict[str, Any]], model: dict[str, Any], max_length: int | None
) -> VectorSettings:
    if foreign := [x["type"] for x in modules if not x["type"].startswith("sentence_transformers.")]:
        raise UsageError(f"{stored.what} needs the code of {foreign[0]}, which is never run; give another model")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    path = f"{modules[kinds.index('Pooling')]['path']}/config.json" if "Pooling" in kinds else None
    pooling = _read_json(stored, path) if path else {}
    if pooling is None:
        raise UsageError(f"{stored.what} lacks {path}; copy the model with its subfolders")
    own = dict(next(filter(None, (_read_json(stored, name) for name in _SETTINGS)), {}))
    length, lower_case = own.pop("max_seq_length", None), bool(own.pop("do_lower_case", False))
    own.pop("unpad_inputs", None)
    length = length or min(stored.tokenizer.model_max_length, _positions(stored))
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    if (default := model.get("default_prompt_name")) is not None and default not in prompts:
        raise UsageError(f"{stored.what} lacks its default prompt, {default!r}; add it to {_MODEL_SETTINGS}")
    mode, include_prompt = _pooling_name(pooling), pooling.get("include_prompt", True)
    others = [f"a {kind} module" for kind, usual in zip_longest(kinds, _FOLDERS) if kind not in (usual, None)]
    others += [f"the setting {key}" for key, value in own.items() if value and value != _PLAIN_TRANSFORMER.get(key)]
    others += [f"{mode} pooling"] * (mode not in POOLINGS)
    others += [_LEAVES_OUT_THE_PROMPT] * (not include_prompt and any(prompts.values()))
    others += [f"a {stored.config.model_type} model inside"] * (not stored.is_language_model)
    return VectorSettings(
        stored.max_length(max_length or min(length, longest_input(stored.config))),
        mode,
        lower_case,
        "Normalize" in kinds,
        prompts,
        default,
        include_prompt,
        model.get("truncate_dim"),
        similarity=model.get("similarity_fn_name") or "cosine",
        unsupported=others[0] if others else "",
    )


def _positions(stored: StoredModel) -> int:
    """sentence-transformers caps the length at the config's figure, even where positions are relative."""
    positions: int = getattr(stored.config, "max_position_embeddings", -1)
    return positions if positions > 0 else longest_input(stored.config)


def _pooling_name(pooling: dict[str, Any]) -> str:
    if stated := pooling.get("pooling_mode"):
        by_mode = {mode: name for name, (_, mode) in _MODES.items()}
        return "+".join(by_mode[mode] for mode in ([stated] if isinstance(stated, str) else stated))
    return "+".join(name for name, (switch, _) in _MODES.items() if pooling.get(f"pooling_mode_{switch}")) or "mean"


def _read_json(stored: StoredModel, name: str) -> Any:
    """Read one of the model's files, or return None if it has no such file."""
    remedy = _REMEDY if Path(stored.location).is_dir() else _HUB_REMEDY
    return hub.load(stored.location, partial(_fetched_json, name), what=f"{stored.what}: {name}", remedy=remedy)


def _fetched_json(name: str, location: str, local_files_only: bool = False, **_: Any) -> Any:
    if Path(location).is_dir():
        return files.read_json(Path(location, name)) if Path(location, name).exists() else None
    if huggingface_hub.try_to_load_from_cache(location, name) is huggingface_hub._CACHED_NO_EXIST:
        return None
    try:
        return files.read_json(Path(huggingface_hub.hf_hub_download(location, name, local_files_only=local_files_only)))
    except OSError as error:
        # A mirror may not say that it is the file that is missing, and the client then reports a lost connection.
        if any(isinstance(x, HfHubHTTPError) and x.response.status_code == 404 for x in (error, error.__cause__)):
            return None
        raise
