"""A job ends by showing what its model has learnt, where the run is, and the commands that come next."""

import shlex

from pretrain.distributed.context import DistContext
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory
from pretrain.tasks.base import Examples
from pretrain.text import one_line

_MASKS = ("<mask>", "[MASK]")
_SENTENCES = 2


def next_steps(run: RunDirectory, ctx: DistContext, is_finished: bool, examples: Examples) -> str:
    command, quoted = run.command(), shlex.quote(run.name)
    module, more = ("pretrain.train", "num_iterations") if command == "train" else (f"pretrain {command}", "epochs")
    if run.read_flags().train_minutes:
        more = "train_minutes"
    launcher = f"pretrain {command}" if ctx.size == 1 else "your launch command, with"
    if 1 < ctx.size == ctx.local_size:
        launcher = f"deepspeed --num_gpus {ctx.size} --module {module}"
    masked = [x for x in examples if is_finished and x[1] and any(mask in x[0] for mask in _MASKS)]
    lines = [line for example in masked[:_SENTENCES] for line in _filled(*example)]
    lines += [("run", run.name)] + [("model", f"{run.name}/{layout.FINAL_MODEL}")] * is_finished
    lines += [("try", f"pretrain fill {quoted} 'This is <mask> example.'")] * bool(masked)
    lines += [("resume", f"{launcher} --load_checkpoint_dir {quoted}" + f" --{more} N" * is_finished)]
    lines += [("watch", f"tensorboard --logdir {shlex.quote(f'{run.name}/{layout.TENSORBOARD}')}")]
    return "".join(f"\n  {name:<13}{text}" for name, text in lines)


def _filled(sentence: str, pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    rights, guesses = (
        " | ".join(one_line(token.strip(" ") or repr(token)) for token in tokens) for tokens in zip(*pairs, strict=True)
    )
    return [("held out", one_line(sentence)), ("  guessed", guesses), ("  right", rights)]
