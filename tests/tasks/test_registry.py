import json
import re
import shutil
import sys

import pytest

from pretrain import finetune
from tests import jobs

USE = """
import json, sys, pretrain
model, flags, output = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
result = pretrain.finetune(model, **flags)
print(json.dumps(result | pretrain.predict(result["model"], dataset=flags["validation_dataset"], output=output)))
"""


@pytest.mark.full
def test_the_manuals_task_is_one_new_file(encoder, settings, tmp_path):
    code = shutil.copytree(jobs.ROOT / "pretrain", tmp_path / "code" / "pretrain").parent
    shutil.copytree(jobs.ROOT / "ds_configs", code / "ds_configs")
    (example,) = re.findall(r"```python\n(.*?)```", (jobs.ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)
    (code / "pretrain" / "tasks" / "smoothed.py").write_text(example)
    flags = settings(epochs=1, checkpoint_dir=str(tmp_path))
    arguments = [encoder(), json.dumps(flags | {"task": "smoothed"}), tmp_path / "labels.jsonl"]
    job = jobs.run([sys.executable, "-c", USE, *arguments], code, PYTHONPATH=str(code))
    assert job.returncode == 0, job.stderr
    result = json.loads(job.stdout.splitlines()[-1])
    assert result["rows"] == 30 and result["loss"] != finetune(encoder(), **flags)["loss"]
