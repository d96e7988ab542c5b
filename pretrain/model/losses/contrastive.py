"""These losses take the unit vectors and the targets of a `ContrastiveBatch`, or of several."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data.labelled.contrastive import ANCHOR, NEGATIVE, POSITIVE


def similarities(vectors: Tensor, targets: Tensor) -> Tensor:
    """Return each anchor's cosine with each positive, and then with each hard negative. Its own is on the diagonal.

    A copy of the anchor, or of a positive that it or a copy of it has, is no negative, and gets minus infinity.
    """
    anchors, candidates = _places(targets)
    return (vectors[anchors] @ vectors[candidates].T).masked_fill(_is_no_negative(targets), -math.inf)


@dataclass(frozen=True)
class ContrastiveLoss:
    """It is InfoNCE (van den Oord et al., 2018), summed over the anchors.

    In a row with a teacher's scores, its own passages together take the positive's place, and are ordered by KL
    divergence or by margin MSE (Hofstätter et al., 2020). Matryoshka learning (Kusupati et al., 2022) averages the loss
    over the whole vectors and their first parts.
    """

    temperature: float
    widths: tuple[int, ...] = ()
    distillation: str | None = None
    teacher_scale: float = 1.0  # makes logits of the scores

    def __call__(self, vectors: Tensor, targets: Tensor) -> Tensor:
        (anchors, candidates), is_left_out = _places(targets), _is_no_negative(targets)
        losses = []
        for part in self.at_each_width(vectors):
            logits = part[anchors] @ part[candidates].T / self.temperature
            loss = -F.log_softmax(logits.masked_fill(is_left_out, -math.inf), 1).diagonal()
            losses.append((self._distilled(loss, logits, is_left_out, targets) if self.distillation else loss).sum())
        return torch.stack(losses).mean()

    def at_each_width(self, vectors: Tensor) -> list[Tensor]:
        return [vectors, *(F.normalize(vectors[:, :width]) for width in self.widths)]

    def _distilled(self, plain: Tensor, logits: Tensor, is_left_out: Tensor, targets: Tensor) -> Tensor:
        (anchors, candidates), rows = _places(targets), (targets[:, 0] == ANCHOR).cumsum(0)
        is_other = rows[anchors, None] != rows[candidates]
        scores = targets[candidates, 2].to(logits.dtype) * self.teacher_scale
        teacher, own = scores.nan_to_num(), logits.masked_fill(is_other, -math.inf).logsumexp(1)
        in_batch = logits.masked_fill(is_left_out & is_other, -math.inf).logsumexp(1) - own
        if self.distillation == "kl":
            wanted = teacher.expand_as(logits).masked_fill(is_other, -math.inf).softmax(1)
            ordering = (torch.xlogy(wanted, wanted) - wanted * (logits - own[:, None])).sum(1)
        else:
            errors = (logits.diagonal()[:, None] - logits) - (teacher[: len(anchors), None] - teacher)
            ordering = errors.masked_fill(is_other, 0).square().sum(1) / ((~is_other).sum(1) - 1).clamp(min=1)
        return torch.where(scores[: len(anchors)].isnan(), plain, in_batch + ordering)


def _places(targets: Tensor) -> tuple[Tensor, Tensor]:
    anchors, positives, negatives = ((targets[:, 0] == role).nonzero()[:, 0] for role in (ANCHOR, POSITIVE, NEGATIVE))
    return anchors, torch.cat([positives, negatives])


def _is_no_negative(targets: Tensor) -> Tensor:
    (anchors, candidates), texts = _places(targets), targets[:, 1]
    rows, columns = (texts[indices].unique(return_inverse=True)[1] for indices in (anchors, candidates))
    is_match = torch.zeros(len(rows), len(columns), dtype=torch.bool, device=targets.device)
    is_match[rows, columns[: len(rows)]] = True
    is_left_out = is_match[rows][:, columns] | (texts[anchors, None] == texts[candidates])
    is_left_out.diagonal().fill_(False)
    return is_left_out
