"""Regrouping padded texts by length."""

import copy
import operator

import pytest
import torch
from tiny_models import TINY
from torch import nn

import secateur
from secateur.calibration.batch_source import BatchSource
from secateur.calibration.padding import bucket_by_length, bucket_training_batches, find_padding_values
from secateur.calibration.reader import BatchReader
from secateur.recovery.training import Trainer


def make_padded_batch(count=40, width=30, left=False):
    mask = (torch.arange(width) < torch.randint(2, 14, (count, 1))).long()
    mask = mask.flip(1) if left else mask
    return {"input_ids": torch.randint(3, 100, mask.shape) * mask, "attention_mask": mask}


def read_batches(model, data):
    return list(BatchReader(model).read_batches(data))


def bucket_for_training(batches, padding_values):
    return list(bucket_training_batches(iter(batches), padding_values, 0))


@torch.no_grad()
@pytest.mark.parametrize("regroup", [bucket_by_length, bucket_for_training])
def test_every_text_keeps_its_label_and_its_output_with_less_padding(regroup):
    model = TINY["bert"][0]()
    before = read_batches(model, [(make_padded_batch(width=20 + n), torch.arange(40) + 40 * n) for n in range(5)])
    after = regroup(before, find_padding_values(before, model))
    order = torch.cat([batch.labels for batch in after]).argsort()
    old, new = (torch.cat([batch.run_model(model).logits for batch in batches]) for batches in (before, after))
    torch.testing.assert_close(new[order], old)
    assert sum(batch.element_count for batch in after) < 0.5 * sum(batch.element_count for batch in before)


def test_labels_by_token_are_ignored_in_the_new_padding():
    model, batch = TINY["llama"][0](), make_padded_batch()
    before = read_batches(model, [batch | {"labels": batch["input_ids"]}])
    for bucket in bucket_by_length(before, find_padding_values(before, model)):
        inputs = bucket.inputs[1]
        assert torch.equal(bucket.labels, inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100))


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.embed, self.pool = nn.Embedding(100, 8), pool

    def forward(self, input_ids, attention_mask):
        return self.pool(self.embed(input_ids))


@pytest.mark.parametrize(
    ("build_model", "left"),
    [
        (lambda: Pooled(lambda x: x.mean(1)), False),
        (lambda: Pooled(lambda x: x.view(len(x), 30 * 8)), False),
        (TINY["llama"][0], True),
    ],
    ids=["reads its padding", "has one length", "padded on the left"],
)
def test_padding_is_kept_where_it_affects_outputs(build_model, left):
    model = build_model()
    before = read_batches(model, [make_padded_batch(left=left)])
    assert find_padding_values(before, model) is None


def test_bucketing_keeps_the_batch_sizes_and_ignores_the_global_generator():
    model = TINY["bert"][0]()
    before = read_batches(model, [make_padded_batch(count) for count in range(3, 14)])
    first, second = (bucket_for_training(before, find_padding_values(before, model)) for _ in range(2))
    assert list(map(len, first)) == list(map(len, second)) != list(range(3, 14))
    assert sorted(map(len, first)) == list(range(3, 14))


def test_a_target_longer_than_its_source_is_not_trimmed():
    model = TINY["llama"][0]()
    before = read_batches(model, [make_padded_batch() | {"labels": torch.randint(3, 100, (40, 30))} for _ in range(2)])
    assert all(map(operator.is_, bucket_for_training(before, find_padding_values(before, model)), before, strict=True))


@pytest.mark.parametrize("has_custom_loss", [False, True])
def test_training_trims_padding_unless_the_loss_is_custom(has_custom_loss):
    model, widths = TINY["bert"][0](), set()
    data = [(make_padded_batch(8), torch.randint(2, (8,))) for _ in range(16)]
    settings = secateur.Training(loss=(lambda outputs, _: outputs.logits.square().mean()) if has_custom_loss else None)
    student = copy.deepcopy(model)
    student.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: widths.add(inputs[0].shape[1]))
    batches = read_batches(model, data)
    Trainer(
        model, BatchSource.from_batches(batches), settings, 0, padding_values=find_padding_values(batches, model)
    ).train_model(student, 16)
    assert widths == {30} if has_custom_loss else max(widths) < 14
