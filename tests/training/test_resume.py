"""A stopped run carries on to the very result that it would have reached."""

import shutil
from collections import Counter

import pytest

from pretrain import UsageError, files
from pretrain.checkpoint import checkpoints
from pretrain.data import streaming
from pretrain.data.reading import Source
from pretrain.data.sequences import ChunkedSequences
from pretrain.data.tokenization import load_tokenizer
from pretrain.experiment.directory import RunDirectory
from pretrain.train import train
from tests.case_runner import run_case
from tests.jobs import assert_same_run, column, rows, run_cases, tiny

# beta2 0.98 and step 20 are where CPU Adam's running powers go wrong without help. An epoch is 13 steps or so.
HARD = {
    "dropout": 0.1,
    "adam_beta2": 0.98,
    "lr_schedule": "cosine",
    "warmup": 0.1,
    "weight_decay": 0.01,
    "batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_iterations": 26,
    "log_every": 3,
    "eval_every": 8,
    "validation_fraction": 0.1,
}
full = pytest.mark.full
OPTIONS = {
    "fp32": {},
    "bf16": {"dtype": "bf16"},
    "fp16": {"dtype": "fp16", "fault": "tests.faults:fp16_on_any_cpu"},
    "tokens": {"batch_size": None, "tokens_per_batch": 96},
    "concatenate": {"concatenate": True},
    "whole words": {"whole_word_masking": True},
    "mixed": {"dataset_weights": "0.8,0.2"},
    "streaming": {"streaming": True},
    "gpt2": {"arch": "gpt2"},
    "muon": {"optimizer": "muon"},
    # It starts at the loss of the words' frequencies, so it needs longer strides to get lower.
    "fast": {"recipe": "fast", "sampled_vocabulary": 100, "lr": 2e-2, "batch_size": 16, "mask_prob": 0.15},
    "bf16 zero0": {"dtype": "bf16", "ds_config": "zero0"},
    "bf16 zero1": {"dtype": "bf16", "ds_config": "zero1"},
    "bf16 zero2": {"dtype": "bf16", "ds_config": "zero2"},
    "bf16 zero3": {"dtype": "bf16", "ds_config": "zero3_offload", "arch": "modernbert"},
    "fp16 zero0": {"dtype": "fp16", "ds_config": "zero0", "fault": "tests.faults:fp16_on_any_cpu"},
    "muon zero3": {"optimizer": "muon", "ds_config": "zero3"},
    "tensor": {"tensor_parallel": 2, "dtype": "bf16"},
}
ON_ONE_RANK = [name for name in OPTIONS if name != "tensor"]
QUICK_ON_ONE = ["fp32", "bf16", "fp16", "mixed", "fast"]
QUICK_ON_TWO = ["streaming", "muon"]
KEEPS_THE_INVARIANTS = ["tokens", "concatenate", "whole words", "mixed", "gpt2", "muon", "muon zero3", "fast"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each line repeats one word, so that a few steps lower the loss, even from that of the words' frequencies."""
    words = ["resume", "rank", "shard", "token", "step", "seed", "mask", "epoch", "batch", "loss", "norm"]
    lines = [f"{words[line % 11]} " * (3 + line % 17) + str(line) for line in range(110)]
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n".join(lines))
    return path


def cases_of(folder, name, corpus, **overrides):
    flags = HARD | {"dataset": f"{corpus},sample" if name == "mixed" else str(corpus)} | OPTIONS[name] | overrides
    if name == "fast":  # a few held-out lines are too noisy to show its small gain
        flags |= {"validation_dataset": str(corpus), "max_validation_documents": 110}
    fault = {"fault": flags["fault"]} if "fault" in flags else {}
    resume = {"load_checkpoint_dir": str(folder / f"{name} stopped"), **fault}
    return {
        name: tiny(folder, name, **flags),
        f"{name} first stop": tiny(folder, f"{name} stopped", **flags, stop_at=7),
        f"{name} second stop": resume | {"stop_at": 22},
        f"{name} end": resume,
    }


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x in QUICK_ON_ONE else [full]) for x in ON_ONE_RANK])
def test_exact_resume(name, corpus, tmp_path):
    assert [run_case(case)[0] for case in cases_of(tmp_path, name, corpus).values()] == [0, 143, 143, 0]
    assert_same_run(tmp_path / f"{name} stopped", tmp_path / name)
    assert column(tmp_path / name, "step") == [3, 6, 8, 9, 12, 15, 16, 18, 21, 24, 24, 26, 26]
    assert column(tmp_path / name, "val_loss")[-1] < column(tmp_path / name, "val_loss")[0]


def on_two_ranks(folder, names, corpus):
    cases = {key: case for name in names for key, case in cases_of(folder, name, corpus).items()}
    for name in set(names) & set(KEEPS_THE_INVARIANTS):
        cases[f"{name} split"] = cases_of(folder / "split", name, corpus, dropout=0, gradient_accumulation_steps=1)[
            name
        ]
    return folder, run_cases(folder, cases)


@pytest.fixture(scope="module")
def quick(tmp_path_factory, corpus):
    return on_two_ranks(tmp_path_factory.mktemp("quick"), QUICK_ON_TWO, corpus)


@pytest.fixture(scope="module")
def rest(tmp_path_factory, corpus):
    return on_two_ranks(tmp_path_factory.mktemp("rest"), [x for x in OPTIONS if x not in QUICK_ON_TWO], corpus)


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x in QUICK_ON_TWO else [full]) for x in OPTIONS])
def test_exact_resume_and_the_one_rank_run_on_two_ranks(name, corpus, request, tmp_path):
    folder, results = request.getfixturevalue("quick" if name in QUICK_ON_TWO else "rest")
    assert [results[key][0] for key in cases_of(folder, name, corpus)] == [0, 143, 143, 0]
    assert_same_run(folder / f"{name} stopped", folder / name)
    if name in KEEPS_THE_INVARIANTS:
        assert run_case(cases_of(tmp_path, name, corpus, dropout=0)[name])[0] == 0
        for key in ("loss", "grad_norm", "tokens"):
            found, expected = (column(parent / name, key) for parent in (folder / "split", tmp_path))
            assert found[0] == pytest.approx(expected[0], rel=2e-6)
            # Muon's orthogonalisation magnifies the rounding of each update.
            assert found == pytest.approx(expected, abs=1e-4, rel=1e-4 * (name == "fast"))


def test_a_streamed_run_refuses_another_rank_count(quick, tmp_path):
    with pytest.raises(UsageError, match="on its 2 rank"):
        train(load_checkpoint_dir=shutil.copytree(quick[0] / "streaming", tmp_path / "copy"), num_iterations=30)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, corpus):
    return train(**tiny(tmp_path_factory.mktemp("undisturbed"), dataset=str(corpus), dropout=0.1, checkpoint_every=2))


@pytest.fixture(scope="module")
def stopped_original(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("stopped")
    assert run_case(tiny(folder, dataset=str(corpus), dropout=0.1, checkpoint_every=2, stop_at=4))[0] == 143
    return folder / "run"


@pytest.fixture
def stopped(stopped_original, tmp_path):
    """A copy, so each test also shows that a moved run resumes."""
    return shutil.copytree(stopped_original, tmp_path / "a run [1] 运行")


def test_a_stop_leaves_a_checkpoint_and_removes_the_stop_file(stopped):
    assert checkpoints.kept_steps(stopped) == [2, 4]
    assert (stopped / "latest").read_text() == "global_step4"
    assert RunDirectory(stopped).state() == "stopped"
    assert not (stopped / "STOP").exists() and not (stopped / "model").exists()


def shard(run, step):
    return next((run / f"global_step{step}").glob("*optim_states.pt"))


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda run: shard(run, 4).write_bytes(shard(run, 4).read_bytes()[:1000]),
    "flipped": lambda run: flip_a_byte(shard(run, 4)),
    "missing shard": lambda run: shard(run, 4).unlink(),
    "missing manifest": lambda run: (run / "global_step4" / "manifest.json").unlink(),
    "flipped progress": lambda run: flip_a_byte(run / "global_step4" / "progress.json"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_set_aside(damage, stopped, undisturbed, log):
    DAMAGE[damage](stopped)
    assert_same_run(train(load_checkpoint_dir=stopped), undisturbed)
    assert any("global_step4 is damaged" in line for line in log) and "Resuming from step 2" in log
    assert (stopped / "damaged.global_step4").is_dir()


@pytest.mark.parametrize("latest", [None, b"global_step2", b"\xff"])
def test_a_missing_or_wrong_latest_loses_nothing(latest, stopped, undisturbed, log):
    (stopped / "latest").write_bytes(latest) if latest else (stopped / "latest").unlink()
    assert_same_run(train(load_checkpoint_dir=stopped), undisturbed)
    assert "Resuming from step 4" in log


@pytest.mark.parametrize("fate", ["all damaged", "gone"])
def test_a_run_without_a_whole_checkpoint_is_refused_and_left_alone(fate, stopped):
    for step in (2, 4):
        flip_a_byte(shard(stopped, step)) if fate == "all damaged" else shutil.rmtree(shard(stopped, step).parent)
    before = {path: path.stat().st_size for path in stopped.rglob("*")}
    with pytest.raises(UsageError, match=fate):
        train(load_checkpoint_dir=stopped)
    assert {path: path.stat().st_size for path in stopped.rglob("*")} == before


def test_a_run_killed_before_its_first_checkpoint_starts_again_and_says_so(stopped, undisturbed, log):
    (stopped / "global_step2").rename(files.partial_beside(stopped / "global_step2"))
    shutil.rmtree(stopped / "global_step4")
    (stopped / "latest").unlink()
    assert_same_run(train(load_checkpoint_dir=stopped), undisturbed)
    assert any("resumes from step 0" in line for line in log)
    assert not list(stopped.glob(".*.partial"))


def test_a_run_killed_between_its_last_checkpoint_and_its_model_finishes(undisturbed, tmp_path):
    run = shutil.copytree(undisturbed, tmp_path / "run")
    shutil.rmtree(run / "model")
    RunDirectory(run).write_status("running", 0)
    assert_same_run(train(load_checkpoint_dir=run), undisturbed)


def test_a_finished_run_says_so_and_can_be_extended(undisturbed, tmp_path, corpus, log):
    run = shutil.copytree(undisturbed, tmp_path / "run")
    assert train(load_checkpoint_dir=run) == run
    assert "already finished" in log[-1]
    train(load_checkpoint_dir=run, num_iterations=9, keep_checkpoints=2)
    longer = train(**tiny(tmp_path, "longer", dataset=str(corpus), dropout=0.1, checkpoint_every=2, num_iterations=9))
    assert_same_run(run, longer)
    assert checkpoints.kept_steps(run) == [8, 9]
    assert files.read_json(run / "hparams.json")["num_iterations"] == 9


def test_a_new_rate_applies_and_is_recorded(stopped):
    train(load_checkpoint_dir=stopped, lr=5e-4)
    assert column(stopped, "lr") == [1e-3] * 4 + [5e-4] * 2
    assert files.read_json(stopped / "hparams.json")["lr"] == 5e-4


def test_extending_a_decay_logs_both_rates(tmp_path, log):
    run = train(**tiny(tmp_path, lr_schedule="linear", num_iterations=2))
    train(load_checkpoint_dir=run, num_iterations=4)
    assert any("from 0 to 0.00025" in line for line in log)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"h_dim": 64}, "--h_dim 64"),
        ({"seed": 1, "mask_prob": 0.2}, "--mask_prob 0.2"),
        ({"batch_size": 16}, "global batch of 8"),
        ({"num_iterations": 3}, "at step 4"),
        ({"dataset": "sample"}, "--accept_changed_data"),
    ],
)
def test_what_would_change_the_run_is_refused_by_name(flags, named, stopped):
    before = (stopped / "hparams.json").read_bytes()
    with pytest.raises(UsageError, match=named):
        train(load_checkpoint_dir=stopped, **flags)
    assert (stopped / "hparams.json").read_bytes() == before


def test_the_same_content_at_a_new_path_is_fine(stopped, undisturbed, corpus, tmp_path):
    tokenizer = shutil.copytree(stopped / "tokenizer", tmp_path / "tokenizer")
    train(
        load_checkpoint_dir=stopped, dataset=shutil.copy(corpus, tmp_path / "moved.txt"), tokenizer=tokenizer, h_dim=32
    )
    assert_same_run(stopped, undisturbed)


def test_a_changed_corpus_is_taken_knowingly_and_once(stopped):
    train(load_checkpoint_dir=stopped, dataset="sample", accept_changed_data=True)
    assert checkpoints.read_state(stopped / "global_step6").positions == [[16]]
    assert rows(train(load_checkpoint_dir=stopped, num_iterations=7))[-1]["step"] == 7


def test_a_changed_tokenizer_is_refused(stopped, tmp_path):
    tokenizer = load_tokenizer(str(stopped / "tokenizer"))
    tokenizer.add_tokens(["zzz"])
    tokenizer.save_pretrained(tmp_path / "other")
    with pytest.raises(UsageError, match="not the one that this run began with"):
        train(load_checkpoint_dir=stopped, tokenizer=tmp_path / "other", accept_changed_data=True)
    tokenizer.save_pretrained(stopped / "tokenizer")
    with pytest.raises(UsageError, match="has changed"):
        train(load_checkpoint_dir=stopped)


def test_one_command_starts_or_continues_but_never_overwrites(stopped, undisturbed, corpus):
    flags = tiny(stopped.parent, stopped.name, dataset=str(corpus), dropout=0.1, checkpoint_every=2)
    with pytest.raises(UsageError, match="--auto_resume"):
        train(**flags)
    assert_same_run(train(**flags, auto_resume=True), undisturbed)


def test_a_run_in_use_is_refused(stopped, monkeypatch):
    monkeypatch.setattr("pretrain.experiment.directory._LOCK_WAIT_SECONDS", 0)
    holder = RunDirectory(stopped)
    holder.lock()
    with pytest.raises(UsageError, match="in use"):
        train(load_checkpoint_dir=stopped)
    holder.unlock()
    assert RunDirectory(train(load_checkpoint_dir=stopped)).state() == "finished"


@pytest.fixture
def reads(monkeypatch):
    """Counts the documents that are read and tokenised, and the sequences that are looked up and fetched."""
    counts = Counter()

    def count_documents(name, key):
        read = getattr(Source, name)

        def counting(*arguments, **options):
            for document in read(*arguments, **options):
                counts[key] += 1
                yield document

        monkeypatch.setattr(Source, name, counting)

    def count_items(owner, name, key, place):
        call = getattr(owner, name)

        def counting(*arguments):
            counts[key] += len(arguments[place])
            return call(*arguments)

        monkeypatch.setattr(owner, name, counting)

    count_documents("documents", "read from the start")
    count_documents("shard_documents", "read from a shard")
    count_items(streaming, "tokenise", "tokenised", 0)
    count_items(ChunkedSequences, "lengths", "looked up", 1)
    count_items(ChunkedSequences, "take", "fetched", 1)
    return counts


def move_checkpoint(run, step, new_step, batch_size):
    old = run / f"global_step{step}"
    progress = files.read_json(old / "progress.json") | {"step": new_step, "positions": [[batch_size * new_step]]}
    files.write_json(old / "progress.json", progress)
    manifest = files.read_json(old / "manifest.json") | {"step": new_step}
    entry = {"size": (old / "progress.json").stat().st_size, "sha256": files.checksum(old / "progress.json")}
    files.write_json(old / "manifest.json", manifest | {"files": manifest["files"] | {"progress.json": entry}})
    old.rename(run / f"global_step{new_step}")


@pytest.mark.parametrize("step", [4, 10**6])
def test_a_resume_replays_nothing(step, corpus, tmp_path, reads):
    run = train(**tiny(tmp_path, dataset=corpus, validation_fraction=0, num_iterations=4))
    move_checkpoint(run, 4, step, batch_size=8)
    reads.clear()
    train(load_checkpoint_dir=run, num_iterations=step + 1)
    assert checkpoints.read_state(run / f"global_step{step + 1}").positions == [[8 * step + 8]]
    assert reads["read from the start"] == reads["read from a shard"] == 0
    # The one step's sequences, and at most those of the two steps that are prefetched.
    assert 8 <= reads["looked up"] <= 24 and 8 <= reads["fetched"] <= 24


def test_a_streamed_resume_reads_only_its_shard_and_tokenises_only_its_buffer(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(streaming, "BUFFER_DOCUMENTS", 50)
    (tmp_path / "shards").mkdir()
    for shard in range(12):
        (tmp_path / "shards" / f"{shard}.txt").write_text("".join(f"line {x} of {shard}\n" for x in range(100)))
    flags = {"dataset": tmp_path / "shards", "streaming": True, "validation_fraction": 0, "batch_size": 10}
    # This ends 10 documents into the second and last buffer of the third shard.
    run = train(**tiny(tmp_path, **flags, num_iterations=26))
    reads.clear()
    train(load_checkpoint_dir=run, num_iterations=27)
    assert reads["read from the start"] <= 1000  # every job samples these, to judge the tokenizer's fit
    assert (reads["read from a shard"], reads["tokenised"]) == (100, 50)
    assert 10 <= reads["fetched"] <= 30


def test_saving_by_the_clock_keeps_all_with_zero(tmp_path):
    run = train(**tiny(tmp_path, checkpoint_minutes=1e-9, keep_checkpoints=0, num_iterations=7))
    assert checkpoints.kept_steps(run) == [1, 2, 3, 4, 5, 6, 7]


def test_checkpoints_that_will_not_fit_draw_a_warning(tmp_path, log):
    checkpoints.warn_if_disk_is_short(tmp_path, 1000, 5)
    assert not log
    checkpoints.warn_if_disk_is_short(tmp_path, 10**15, 5)
    assert "--keep_checkpoints" in log[0]
