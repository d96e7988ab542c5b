"""The whole trainer against a plain loop of stock transformers and torch's AdamW."""

import pytest
import torch
import transformers

from pretrain import create_data_iterator
from pretrain.train import train
from tests.jobs import column, tiny, weights


@pytest.mark.parametrize("max_grad_norm", [0.5, 0])
def test_losses_gradient_norms_and_weights(max_grad_norm, tmp_path):
    flags = {"validation_fraction": 0, "weight_decay": 0.1, "max_grad_norm": max_grad_norm}
    start = train(**tiny(tmp_path, "start", **flags, lr=0, num_iterations=1)) / "model"
    run = train(**tiny(tmp_path, **flags, num_iterations=10))

    model = transformers.AutoModelForMaskedLM.from_pretrained(start).train()
    groups = [[x for x in model.parameters() if (x.dim() > 1) == decays] for decays in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1]}], 1e-3, weight_decay=0
    )
    batches = create_data_iterator(0.15, 0.1, 0.1, 8, 48, str(start), dataset="sample")
    losses, norms, tokens = [], [], [0]
    for _ in range(10):
        ids, labels, mask = next(batches).values()
        loss = model(ids, mask, labels=labels.masked_fill(labels == model.config.pad_token_id, -100)).loss
        loss.backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm or torch.inf)))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        tokens.append(tokens[-1] + int(mask.sum()))

    assert column(run, "loss") == pytest.approx(losses, abs=1e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, abs=1e-5)
    assert column(run, "tokens") == tokens[1:]
    for name, weight in weights(run).items():
        torch.testing.assert_close(weight, model.state_dict()[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", ["zero1_offload", pytest.param("zero2_offload", marks=pytest.mark.full), "zero1"])
@pytest.mark.parametrize("micro_steps", [1, 2])
def test_bf16_follows_fp32(config, micro_steps, tmp_path):
    split = {"batch_size": 8 // micro_steps, "gradient_accumulation_steps": micro_steps, "ds_config": config}
    exact, rounded = train(**tiny(tmp_path, "fp32")), train(**tiny(tmp_path, "bf16", dtype="bf16", **split))
    assert column(rounded, "loss") == pytest.approx(column(exact, "loss"), abs=0.01)
    assert column(rounded, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("config", ["zero1_offload", "zero1", "zero3"])
@pytest.mark.parametrize("dtype", ["auto", "fp16"])
def test_a_gpu_follows_fp32_in_half_precision(config, dtype, tmp_path):
    exact, rounded = train(**tiny(tmp_path, "fp32")), train(**tiny(tmp_path, "half", dtype=dtype, ds_config=config))
    assert column(rounded, "loss") == pytest.approx(column(exact, "loss"), abs=0.02)
