"""A run's gitdiff.log holds only the changes that are small, textual and safe to share."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatch

from pretrain.experiment.secret_scan import secret_in
from pretrain.text import one_line

_MOST_MEGABYTES = 2
# Each pattern is matched against the end of a path, in lower case.
_SECRET_FILES = (
    *(".env", ".env[._-]*", "*.env", ".envrc", ".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", ".htpasswd"),
    *("*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.tfvars", "*.tfstate"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", ".ssh/*", ".aws/*", ".gnupg/*", ".kube/*", ".docker/config*"),
    *("*credentials", "*credentials.*", "*secret", "*secrets", "*secret.*", "*secrets.*", "*secrets/*"),
    *("client_secret*", "*service[_-]account*.json", "kaggle.json", "kubeconfig", ".s3cfg", ".boto", ".comet.config"),
    *("token", "token.txt", "token.json", "*[._-]token", "*_token.txt", "*api_key", "*api_key.txt", "password*.txt"),
)
_FILE_HEADER = re.compile(rb'^(diff --git "?a/.* "?b/.*\n)', re.MULTILINE)
_BINARY = re.compile(rb"^Binary files .* differ$|\0", re.MULTILINE)


@dataclass
class Patch:
    content: bytes = b""
    held: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # each with its reason


def shareable_patch(diff: bytes) -> Patch:
    """Leave whole files out of git's diff, so that `git apply` takes the rest. The smallest changes get the room."""
    patch = Patch()
    for name, change in sorted(_changes(diff).items(), key=lambda item: len(item[1])):
        if any(fnmatch(f"/{name.lower()}", f"*/{x}") for x in _SECRET_FILES):
            patch.left_out.append(f"{name} (may hold secrets)")
        elif _BINARY.search(change):
            patch.left_out.append(f"{name} (binary or very large)")
        elif len(patch.content) + len(change) > _MOST_MEGABYTES * 10**6:
            patch.left_out.append(f"{name} (beyond the limit of {_MOST_MEGABYTES} MB)")
        elif kind := secret_in(name, _lines(change)):
            patch.left_out.append(f"{name} (may hold secrets: {kind})")
        else:
            patch.content += change
            patch.held.append(name)
    return patch


def _lines(change: bytes) -> list[str]:
    """Return the lines that a change shows of its file. Removed ones and those around them leak as much as new ones."""
    hunks = change.decode(errors="replace").partition("\n@@")[2].split("\n")
    return [line[1:] for line in hunks if not line.startswith(("index ", "+Subproject commit", "-Subproject commit"))]


def _changes(diff: bytes) -> dict[str, bytes]:
    """Split a diff by file. A file that becomes a symbolic link has two parts."""
    changes: dict[str, bytes] = {}
    parts = _FILE_HEADER.split(diff)
    for header, body in zip(parts[1::2], parts[2::2], strict=True):
        paths = header.removeprefix(b"diff --git ").removesuffix(b"\n")
        # Without rename detection the two paths are the same, and so is their quoting.
        path = paths[: len(paths) // 2].strip(b'"').removeprefix(b"a/")
        name = one_line(path.decode(errors="surrogateescape"))
        changes[name] = changes.get(name, b"") + header + body
    return changes
