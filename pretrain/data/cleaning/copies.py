"""Copies are found by a hash of the text, and near copies by MinHash with locality-sensitive hashing (Broder, 1997).

rensa makes the signatures, and datatrove's bucket stage pairs the documents that agree in a band. Its clustering would
keep any one of them, unchecked. Here a pair must agree in its whole signatures, and then the later document goes.
"""

import resource
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from pretrain import files
from pretrain.data.cleaning.flags import EXACT_COPY, NEAR_COPY
from pretrain.data.cleaning.words import ngrams, words_with_marks
from pretrain.data.rng import splitmix64
from pretrain.data.workers.executors import local_folder

_PERMUTATIONS, _SHINGLE_WORDS, _SEED = 128, 5, 1
_LEAST_RECALL = 0.9  # at the threshold itself
_RECORD = np.dtype([("high", "<u8"), ("low", "<u8"), ("document", "<u4")])  # as in datatrove's signature files
_SPARE_BITS = np.uint64(4)  # datatrove reads only hashes below 2 ** 61
_RECORDS_AT_ONCE = 256


@dataclass(frozen=True)
class Copies:
    """Bucket 0 is for exact copies, and each other one for a band."""

    folder: Path
    similarity: float | None

    @property
    def band_size(self) -> int:
        """Take the longest bands, and so the fewest false pairs, that still find most copies at the threshold."""
        chance = {x: 1 - (1 - (self.similarity or 1) ** x) ** (_PERMUTATIONS // x) for x in range(1, _PERMUTATIONS + 1)}
        return max(size for size in chance if chance[size] >= _LEAST_RECALL)

    def bucket_count(self) -> int:
        return 1 + (_PERMUTATIONS // self.band_size if self.similarity else 0)

    def sign(self, piece: int, documents: Iterator[tuple[int, str]]) -> None:
        """Store the hashes of a piece's documents, which come with their numbers."""
        from rensa import RMinHash

        numbers, hashes, signed, signatures = array("I"), bytearray(), array("I"), array("I")
        for number, text in documents:
            numbers.append(number)
            hashes += xxhash.xxh3_128_digest(text.encode())
            if self.similarity and len(words := words_with_marks(text)) >= _SHINGLE_WORDS:
                sketch = RMinHash(_PERMUTATIONS, _SEED)
                sketch.update(list(ngrams(words, _SHINGLE_WORDS)))
                signed.append(number)
                signatures.fromlist(sketch.digest())
        self._write_bucket(0, piece, numbers, *np.frombuffer(hashes, "<u8").reshape(-1, 2).T)
        if not self.similarity:
            return
        matrix, size = np.asarray(signatures).reshape(-1, _PERMUTATIONS), self.band_size
        weights = splitmix64(np.arange(size))
        for band in range(self.bucket_count() - 1):
            keys = splitmix64(matrix[:, band * size : (band + 1) * size].astype(np.uint64) @ weights)
            self._write_bucket(band + 1, piece, signed, keys, np.zeros_like(keys))
        by_number = np.zeros((max(numbers, default=0) + 1, _PERMUTATIONS), np.uint16)  # b-bit MinHash
        by_number[np.asarray(signed)] = matrix
        with files.replacing_file(self.folder / f"signatures{piece}.npy") as file:
            np.save(file, by_number)

    def _write_bucket(self, bucket: int, piece: int, numbers: array, high: np.ndarray, low: np.ndarray) -> None:
        records = np.empty(len(numbers), _RECORD)
        records["high"], records["low"], records["document"] = high >> _SPARE_BITS, low, numbers
        path = self.folder / "buckets" / f"bucket_{bucket:03d}" / f"{piece:05d}.minhash.sig"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(records[np.lexsort((records["low"], records["high"]))].tobytes())
        files.sync(path)

    def pair(self, bucket: int) -> None:
        """Store rows of the earlier piece and document, and the later ones, in the order of the later."""
        from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupBuckets
        from datatrove.utils.hashing import HashConfig

        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # it opens a file of every piece
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        count, folders = self.bucket_count(), map(local_folder, (self.folder / "buckets", self.folder / "pairs"))
        config = MinhashConfig(num_buckets=count, hashes_per_bucket=2, hash_config=HashConfig(hash_fc="sha1"))
        (self.folder / "pairs").mkdir(exist_ok=True)
        MinhashDedupBuckets(*folders, config=config, lines_to_buffer=_RECORDS_AT_ONCE).run(None, bucket, count)
        pairs = np.fromfile(self.folder / "pairs" / f"{bucket:05d}_00.dups", "<u4").reshape(-1, 4)
        with files.replacing_file(self.folder / "pairs" / f"{bucket}.npy") as file:
            np.save(file, np.ascontiguousarray(pairs[np.argsort(pairs[:, 2], kind="stable")].T))

    def found_in(self, piece: int) -> dict[int, tuple[str, int, int]]:
        """Map the number of each copy in a piece to its kind, and the piece and number of an earlier one."""
        exact, *bands = (self._pairs(bucket, piece) for bucket in range(self.bucket_count()))
        found = {later: (EXACT_COPY, other, earlier) for other, earlier, _, later in exact.tolist()}
        if self.similarity:
            candidates = np.unique(np.concatenate(bands), axis=0)
            candidates, own = candidates[~np.isin(candidates[:, 3], exact[:, 3])], self._signatures(piece)
            for other in np.unique(candidates[:, 0]).tolist():
                _, earlier, _, later = candidates[candidates[:, 0] == other].T
                is_near = (self._signatures(other)[earlier] == own[later]).mean(1) >= self.similarity
                for first, second in zip(earlier[is_near].tolist(), later[is_near].tolist(), strict=True):
                    found.setdefault(second, (NEAR_COPY, other, first))
        return found

    def _pairs(self, bucket: int, piece: int) -> np.ndarray:
        columns = np.load(self.folder / "pairs" / f"{bucket}.npy", mmap_mode="r")
        first, last = np.searchsorted(columns[2], np.array([piece, piece + 1], columns.dtype))
        return np.array(columns[:, first:last].T)

    def _signatures(self, piece: int) -> np.ndarray:
        return np.load(self.folder / f"signatures{piece}.npy", mmap_mode="r")
