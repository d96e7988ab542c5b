"""An exported config also has the names that transformers 4.57 reads, or that version would use its defaults."""

from pathlib import Path
from typing import Any

from pretrain import files
from pretrain.model.loading.config_keys import IS_PACKED, SOURCE


def make_portable(path: Path) -> None:
    files.write_json(path, _portable(files.read_json(path)))


def _portable(config: dict[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key not in (IS_PACKED, SOURCE)}
    config |= {side: _portable(config[side]) for side in ("encoder", "decoder") if isinstance(config.get(side), dict)}
    # Version 5 has trained it with absolute positions alone.
    if config["model_type"] != "esm" and str(config.get("position_embedding_type")).startswith("relative_key"):
        del config["position_embedding_type"]
    rope = config.get("rope_parameters") or {}
    if config["model_type"].startswith("modernbert"):
        kinds = [*config["layer_types"], "full_attention"]
        config["global_attn_every_n_layers"] = kinds.index("full_attention", 1)
        config["local_rope_theta"] = rope["sliding_attention"]["rope_theta"]
        config["global_rope_theta"] = rope["full_attention"]["rope_theta"]
    elif "rope_theta" in rope:
        config["rope_theta"] = rope["rope_theta"]
        config |= {"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {}
    return config
