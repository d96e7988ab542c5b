"""What the fork server imports once, so that no forked process has to."""

import gc
import importlib

gc.disable()
for name in ("torch", "transformers.models.roberta.modeling_roberta", "pretrain.run.job", "tests.case_runner"):
    importlib.import_module(name)
importlib.import_module("pretrain.backend.compat").import_deepspeed()
importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # each engine imports it, and it imports Inductor
importlib.import_module("tests.git_once").install()
gc.freeze()  # or each fork's first collection would copy the whole heap
gc.enable()
