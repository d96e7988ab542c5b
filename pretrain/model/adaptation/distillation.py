"""Knowledge distillation (Hinton et al., 2015) trains on a frozen teacher's probabilities at the predicted tokens."""

from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from loguru import logger
from torch import Tensor

from pretrain import files
from pretrain.batch import Batch
from pretrain.config.flags import AdaptationFlags
from pretrain.data.tokenization import Vocabulary
from pretrain.errors import UsageError
from pretrain.model.adaptation.distilbert import as_bert
from pretrain.model.adaptation.positions import with_length
from pretrain.model.adaptation.source import Calibrator, converted
from pretrain.model.heads.language_model import LanguageModel, logits
from pretrain.model.loading import hf_models
from pretrain.model.loading.pretrained import StoredModel
from pretrain.model.packing import PackedBatch


class Teacher:
    def __init__(self, flags: AdaptationFlags, student: Any, auto_class: str, length: int) -> None:
        """Load --teacher for a student of this config that reads `length` tokens, or refuse it."""
        self._stored = stored = StoredModel(str(flags.teacher), "--teacher").checked()
        _check(stored, hf_models.is_causal(student), length, flags.extend_positions)
        stored.settle_path(auto_class)
        model, has_new_head = stored.load_for_training(auto_class, stored.config)
        if has_new_head:
            raise UsageError(f"{stored.what} has no language-model head to teach with; give a model that has one")
        checksum, vocabulary = xxhash.xxh3_128(), sorted(stored.tokenizer.get_vocab().items())
        for _, parameter in model.named_parameters():
            checksum.update(parameter.data.contiguous().numpy().data)
        self.identity = files.digest(checksum.hexdigest(), hf_models.size_flags(stored.config), vocabulary)
        self.weight, self._length = flags.teacher_weight, length
        self._use(as_bert(model), stored.tokenizer)

    def adapt(self, tokenizer: Any, calibrator: Calibrator) -> None:
        """Bring the teacher to the student's vocabulary and length."""
        own, what = self._stored.tokenizer, self._stored.what
        if own.get_vocab() != tokenizer.get_vocab():
            logger.warning(
                f"{what} has another vocabulary, and moving it to the run's makes it a weaker teacher; for a better "
                "one, first train it with --init_from and this run's --tokenizer"
            )
        self._use(converted(self.model.hf_model, own, tokenizer, self._length, calibrator, what), tokenizer)

    def _use(self, hf_model: Any, tokenizer: Any) -> None:
        self.model = LanguageModel(hf_model.requires_grad_(False)).train(False)
        self._tokens = Vocabulary.of(tokenizer).size  # an embedding may have unused rows beyond these

    @torch.no_grad()
    def probabilities(self, batch: Batch, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return a row for each of the batch's targets."""
        hf_model = self.model.hf_model
        if (hf_model.device, hf_model.dtype) != (device, dtype):
            # Buffers such as the rotary frequencies stay in fp32.
            for parameter in hf_model.to(device).parameters():
                parameter.data = parameter.data.to(dtype)
        scores = logits(hf_model, self.model.architecture, PackedBatch(batch, device))
        return scores[: len(batch.targets), : self._tokens].float().softmax(-1)


def _check(stored: StoredModel, is_causal: bool, length: int, may_extend: bool) -> None:
    if hf_models.is_causal(stored.config) != is_causal:
        kinds = ("masked tokens", "the next token")
        raise UsageError(
            f"{stored.what} predicts {kinds[not is_causal]}, and the model in training {kinds[is_causal]}; give a "
            "teacher of the same kind"
        )
    if length > (longest := hf_models.longest_input(stored.config)) and not may_extend:
        raise UsageError(
            f"--max_seq_length {length} is beyond the {longest} positions of {stored.what}; give {longest} or less, "
            "or add --extend_positions"
        )
    with_length(stored.config, length, stored.what)


class Student(LanguageModel):
    def __init__(self, hf_model: Any, teacher: Teacher) -> None:
        super().__init__(hf_model)
        self._teacher = teacher  # not a module, so the engine neither shards nor saves it

    def forward(self, batch: Batch, predict: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """The gradient is the mixed loss's. The value is the plain cross-entropy, so it compares with other runs'."""
        if predict or not self.training:
            return super().forward(batch, predict)
        packed = self.pack_padded(batch)
        taught = self._teacher.probabilities(packed.batch, packed.device, self.hf_model.dtype)
        log_probs = logits(self.hf_model, self.architecture, packed)[: len(taught)].float().log_softmax(-1)
        hard = F.nll_loss(log_probs, packed.targets, reduction="sum")
        soft = -(taught * log_probs[:, : taught.shape[1]]).sum()
        mixed = torch.lerp(hard, soft, self._teacher.weight)
        return (hard.detach() + (mixed - mixed.detach())) * bool(len(batch.predicted))

    def flops(self, batch: Batch) -> float:
        """The teacher has no backward pass, which is two thirds of the count."""
        return super().flops(batch) + self._teacher.model.flops(batch) / 3
