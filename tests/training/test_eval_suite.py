"""A suite is scored at each validation, and changes nothing about the run."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pretrain
from pretrain import UsageError
from pretrain.train import train
from tests.jobs import assert_same_run, rows, run_cases, tiny

FLAGS = {"num_iterations": 2, "dropout": 0.1}


@pytest.fixture
def suite(tmp_path):
    texts = [(f"the {word} of {number}", word) for number in range(20) for word in ("value", "class")]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": x, "label": y}) + "\n" for x, y in texts))
    (tmp_path / "broken.jsonl").write_text("{")
    task = {"task": "classification", "epochs": 1, "dtype": "fp32", "ds_config": "zero1"}
    tasks = [{"name": name, "dataset": f"{data}.jsonl", **task} for name, data in (("bad", "broken"), ("a b", "rows"))]
    (tmp_path / "suite.json").write_text(json.dumps({"tasks": tasks}))
    (tmp_path / "good.json").write_text(json.dumps({"tasks": tasks[1:]}))
    return str(tmp_path / "suite.json")


def test_scores_are_compares_and_a_failing_task_changes_nothing(suite, tmp_path, log):
    run = train(**tiny(tmp_path, **FLAGS, eval_suite=suite))
    assert_same_run(run, train(**tiny(tmp_path, "plain", **FLAGS)))
    (record,) = pretrain.compare(run, suite=tmp_path / "good.json", seeds=1)
    assert rows(run, "eval_a b") == [{"step": 2, "eval_a b": record["mean"]}]
    (event,) = EventAccumulator(str(run / "tb_dir")).Reload().Scalars("Eval/a b")
    assert (event.step, event.value) == (2, pytest.approx(record["mean"]))
    assert sum("the task bad of --eval_suite failed" in line and "broken.jsonl" in line for line in log) == 1
    assert not list(run.glob(".eval_suite*"))


@pytest.mark.full
def test_a_stop_does_not_wait_for_the_suite_and_the_resume_scores_that_step(suite, tmp_path):
    flags = tiny(tmp_path, **FLAGS, eval_suite=suite, eval_every=1, auto_resume=True, ds_config="zero3", batch_size=4)
    # The STOP file appears as step 1 is logged, after the ranks have told each other to go on.
    results = run_cases(tmp_path, {"stop": flags | {"stop_at": 2}})
    assert results["stop"] == [143, "Stopped on request (SIGTERM) at step 1, with a checkpoint"]
    assert not rows(tmp_path / "run", "eval_a b")
    plain = flags | {"run_name": "plain", "eval_suite": None}
    assert [code for code, _ in run_cases(tmp_path, {"resume": flags, "plain": plain}).values()] == [0, 0]
    assert [row["step"] for row in rows(tmp_path / "run", "eval_a b")] == [1, 2]
    assert_same_run(tmp_path / "run", tmp_path / "plain")


@pytest.mark.parametrize(
    ("flags", "message"), [({}, "--eval_suite nothing.yaml is not a file"), ({"eval_every": 0}, "turns them off")]
)
def test_a_suite_that_can_not_run_is_refused_at_the_start(flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(**tiny(tmp_path / "runs", eval_suite="nothing.yaml", **flags))
    assert not (tmp_path / "runs").exists()
