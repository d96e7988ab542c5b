"""These are the names of a run's files. Released runs have them, so none may change."""

HPARAMS = "hparams.json"
METADATA = "run.json"
STATUS = "status.json"
DS_CONFIG = "ds_config.json"
MODEL_CONFIG = "model_config.json"
ENVIRONMENT = "environment.json"
GIT_HASH, GIT_DIFF = "githash.log", "gitdiff.log"
LOG, ERRORS = "train.log", "errors"
METRICS, TENSORBOARD = "metrics.jsonl", "tb_dir"
TRACKERS, TRACKER_STATE = "trackers", "trackers.json"
PROBE = "probe.json"
PROFILE = "profile_trace.json"
TOKENIZER, FINAL_MODEL, BEST_MODEL = "tokenizer", "model", "best"
CARD, SCORES, EXPORT_MANIFEST = "README.md", "scores.json", ".export.json"  # inside an exported model
# This entry of a fine-tuned model's config holds its `text_columns` and `max_seq_length`.
INPUTS = "finetuning_inputs"
CHECKPOINT_PREFIX, LATEST = "global_step", "latest"
CHECKPOINT_MANIFEST, TRAINER_STATE = "manifest.json", "progress.json"  # inside a checkpoint
STOP, LOCK = "STOP", ".lock"
