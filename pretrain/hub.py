"""Models and tokenizers are loaded from a folder, the local cache or the Hugging Face hub, without hanging."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, TypeVar
from urllib.parse import quote

from pretrain.errors import PretrainError, RunFailed, UsageError
from pretrain.redaction import redacted

T = TypeVar("T")

NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_ANSWER_SECONDS = 9.0
_RETRIES = 2
_ASKS_FOR_REMOTE_CODE = "trust_remote_code=True"


def problem() -> str | None:
    """Say why the hub can't be used now, or return None if it can."""
    answer = probe("")
    return None if isinstance(answer, int) else str(answer)


def load(name: str, loader: Callable[..., T], *, what: str, remedy: str) -> T:
    """Call `loader`, a `from_pretrained`, on a folder or a hub name. A cached copy is used without asking the hub.

    An error's message starts with `what`, such as "--tokenizer roberta-bse", and ends with `remedy`.
    """
    path = os.path.expanduser(name)
    is_folder = os.path.isdir(path)
    if not is_folder and (os.path.exists(path) or not NAME.fullmatch(name)):
        cause = "is a file, not a folder" if os.path.exists(path) else "is not a folder: that path does not exist"
        raise UsageError(f"{what} {cause}; {remedy}")
    try:
        return loader(path, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the Rust libraries raise plain Exception
        if is_folder or _ASKS_FOR_REMOTE_CODE in str(error):
            raise _refusal(error, what, remedy) from error
    # The probe comes first, because the library waits long for a silent hub and retries a failing one.
    answer = probe(f"{name}/resolve/main/config.json")
    if isinstance(answer, PretrainError):
        raise type(answer)(f"{what} is neither a folder nor in the local cache, and {answer}; {remedy}")
    try:
        return loader(name, trust_remote_code=False)
    except Exception as error:
        raise _refusal(error, what, remedy, answer) from error


def summary(error: BaseException, length: int = 240) -> str:
    """Put a library's error on one line."""
    cause = f": {error.__cause__}" if type(error).__name__ == "DatasetGenerationError" else ""
    text = " ".join(f"{error}{cause}".split()) + (" is missing" if isinstance(error, KeyError) else "")
    return text[:length].rstrip(".") or type(error).__name__


def probe(path: str) -> int | PretrainError:
    """Return the HTTP status that the hub gives for `path`, or an error that says why it is out of service.

    A busy hub is asked again by its own client, which heeds the wait that it names.
    """
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, http_backoff

    for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        if os.environ.get(variable, "").upper() in constants.ENV_VARS_TRUE_VALUES:
            return UsageError(f"the Hugging Face hub is turned off by {variable}")
    endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
    host = re.split("@|://", endpoint)[-1]  # without any password
    response = _head(url := f"{endpoint}/{quote(path)}")
    if isinstance(response, str):
        return UsageError(f"the Hugging Face hub at {host} {response}")
    if busy := _busy(response):
        logging.getLogger(http_backoff.__module__).addFilter(_without_secrets)
        try:
            response = http_backoff(
                "HEAD", url, max_retries=_RETRIES, headers=build_hf_headers(), timeout=_ANSWER_SECONDS
            )
        except Exception as error:
            return busy_error(error) or busy
    return int(response.status_code)


def _without_secrets(record: logging.LogRecord) -> bool:
    record.msg = redacted(str(record.msg))
    return True


def busy_error(error: BaseException) -> RunFailed | None:
    """Return what to report if a library failed only because the hub is busy, which is no fault of the input."""
    return next(filter(None, (_busy(getattr(cause, "response", None)) for cause in _causes(error))), None)


def _busy(response: Any) -> RunFailed | None:
    status = getattr(response, "status_code", 0)
    if status != 429 and status < 500:
        return None
    advice = "try again later" + (", or raise the rate limit with `hf auth login`" if status == 429 else "")
    return RunFailed(f"the Hugging Face hub answers with HTTP {status}: {advice}")


def _head(url: str) -> Any:
    """Return the response to a HEAD request with the user's token, or a string that says why there is none."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers

    answers: SimpleQueue[Any] = SimpleQueue()

    def request() -> None:
        try:
            answers.put(get_session().head(url, headers=build_hf_headers(), timeout=2 * _ANSWER_SECONDS))
        except Exception as error:
            answers.put(f"can't be reached ({summary(error)})")

    # A socket's time-out covers neither a name look-up nor a server that trickles its answer.
    threading.Thread(target=request, name="hub-probe", daemon=True).start()
    try:
        return answers.get(timeout=_ANSWER_SECONDS)
    except Empty:
        return f"gave no answer in {_ANSWER_SECONDS:g} seconds"


def _refusal(error: Exception, what: str, remedy: str, status: int = 200) -> PretrainError:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, UsageError):
        return error
    if busy := busy_error(error):
        return RunFailed(f"{what} can't be downloaded, as {busy}; {remedy}")
    if _ASKS_FOR_REMOTE_CODE in str(error):
        cause = "needs code from its own repository, which is never run"
    elif any(isinstance(each, GatedRepoError) for each in _causes(error)):
        cause = "is gated: accept its terms on the hub and log in with `hf auth login`"
    elif any(isinstance(each, RepositoryNotFoundError) for each in _causes(error)) or status == 404:
        cause = "is neither a folder nor a model on the hub (a private one needs `hf auth login`)"
    elif status >= 400:  # mirrors refuse in their own ways, which the library calls no connection
        cause = f"is neither a folder nor a model that the hub will serve (HTTP {status}: misspelt or private?)"
    else:
        cause = f"can't be loaded ({summary(error)})"
    return UsageError(f"{what} {cause}; {remedy}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
