"""Loading by name from a folder, the local cache or the Hugging Face hub, without hanging or prompting."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import TypeVar
from urllib.parse import urlsplit

from pretrain.errors import UsageError

T = TypeVar("T")

_ANSWER_SECONDS = 9.0
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TOO_MANY_REQUESTS = 429


def problem() -> str | None:
    """Why the hub can't be used, or None when it answers at all. Takes under 10 seconds."""
    answer = _ask("")
    return answer if isinstance(answer, str) else None


def load(name: str, loader: Callable[..., T], *, what: str, remedy: str) -> T:
    """Call `loader`, a `from_pretrained`, on a folder or a hub name. A cached copy is used without asking the hub.

    Any failure is a UsageError that starts with `what` (such as "--tokenizer roberta-bse") and ends with `remedy`.
    """

    def refusal(cause: str) -> UsageError:
        return UsageError(f"{what} {cause}; {remedy}")

    path = os.path.expanduser(name)
    if os.path.isdir(path):
        try:
            return loader(path, trust_remote_code=False, local_files_only=True)
        except UsageError:
            raise
        except Exception as error:  # the Rust libraries raise plain Exception
            raise refusal(_explain(error)) from error
    if os.path.exists(path):
        raise refusal("is a file, not a folder")
    if not _HUB_NAME.fullmatch(name):
        raise refusal("is not a folder: that path does not exist")

    try:
        return loader(name, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        if _needs_remote_code(error):
            raise refusal(_explain(error)) from error

    # Asked first, because the library waits long for a silent hub and retries a failing one.
    answer = _ask(f"{name}/resolve/main/config.json")
    if isinstance(answer, int) and (answer >= 500 or answer == _TOO_MANY_REQUESTS):
        answer = f"the Hugging Face hub answers with HTTP {answer}"
    if isinstance(answer, str):
        raise refusal(f"is neither a folder nor in the local cache, and {answer}")
    try:
        return loader(name, trust_remote_code=False)
    except UsageError:
        raise
    except Exception as error:
        raise refusal(_explain(error, status=answer)) from error


def _ask(path: str) -> int | str:
    """The HTTP status that the hub gives for `path`, or why it gave none."""
    from huggingface_hub import constants, get_session

    for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        if os.environ.get(variable, "").upper() in constants.ENV_VARS_TRUE_VALUES:
            return f"the Hugging Face hub is turned off by {variable}"
    endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
    answers: SimpleQueue[int | str] = SimpleQueue()

    def request() -> None:
        try:
            answers.put(get_session().head(f"{endpoint}/{path}", timeout=2 * _ANSWER_SECONDS).status_code)
        except Exception as error:
            answers.put(f"can't be reached ({_summary(error)})")

    # A socket's time-out covers neither a name look-up nor a server that trickles its answer.
    threading.Thread(target=request, name="hub-probe", daemon=True).start()
    try:
        answer = answers.get(timeout=_ANSWER_SECONDS)
    except Empty:
        answer = f"gave no answer in {_ANSWER_SECONDS:g} seconds"
    return answer if isinstance(answer, int) else f"the Hugging Face hub at {_host(endpoint)} {answer}"


def _host(endpoint: str) -> str:
    """The endpoint without any password in it."""
    try:
        return urlsplit(endpoint).netloc.rpartition("@")[2] or endpoint
    except ValueError:
        return "HF_ENDPOINT"


def _explain(error: Exception, status: int | None = None) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if _needs_remote_code(error):
        return "needs code from its own repository, which is never run"
    if any(isinstance(cause, GatedRepoError) for cause in _causes(error)):
        return "is gated: accept its terms on the hub and log in with `hf auth login`"
    if any(isinstance(cause, RepositoryNotFoundError) for cause in _causes(error)) or status == 404:
        return "is neither a folder nor a model on the hub (a private one needs `hf auth login`)"
    if status is not None and status >= 400:  # mirrors refuse in their own ways, which the library calls no connection
        return f"is neither a folder nor a model that the hub will serve (HTTP {status}: misspelt or private?)"
    return f"can't be loaded ({_summary(error)})"


def _needs_remote_code(error: Exception) -> bool:
    return "trust_remote_code=True" in str(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _summary(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, KeyError):
        text = f"{text} is missing"
    return (text if len(text) <= 240 else text[:240] + "...").rstrip(".") or type(error).__name__
