"""Loading any supported data source as batches in the model's input format."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.calibration.reader import BatchReader
from secateur.checkpoint.manifest import Preprocessing
from secateur.checkpoint.preprocessing import get_preprocessing
from secateur.checkpoint.sentence_models import get_backbone, is_sentence_model
from secateur.core.batching import run_forward
from secateur.core.errors import DataError, ModelError
from secateur.core.files import PathLike
from secateur.core.models import get_forward_parameters
from secateur.data.arrays import ArrayTable
from secateur.data.batches import Batches, BlockBatches, Rows, SampleBatches, SampleDraw, load_factory_batches
from secateur.data.chats import ChatEncoder
from secateur.data.columns import Roles, Row, Table
from secateur.data.factories import is_factory
from secateur.data.image_folder import ImageFolder
from secateur.data.images import create_image_encoder
from secateur.data.labels import ClassIndex, get_class_names
from secateur.data.models import LoadedModel
from secateur.data.options import ReaderOptions, warn
from secateur.data.tables import open_table
from secateur.data.texts import TextEncoder
from secateur.tasks.causal_lm import CausalLMTask
from secateur.tasks.registry import detect_task

_STORED_FLAGS = "image_size", "mean", "std", "max_length"


def _stack_column(rows: list[Row], role: str) -> Tensor:
    array = np.stack([row[role] for row in rows])
    if array.dtype.kind not in "biuf":
        raise DataError(f"The input on {rows[0]['where']} is of type {array.dtype}, not numbers.")
    dtype = np.int64 if array.dtype.kind in "iu" else array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(dtype))


def _create_array_encoder(roles: Roles) -> Callable[[list[Row]], Any]:
    if list(roles) == ["input"]:
        return lambda rows: _stack_column(rows, "input")
    return lambda rows: {name: _stack_column(rows, name) for name in roles}


class DatasetLoader:
    """Reads data sources as batches for one model."""

    def __init__(self, loaded: LoadedModel, reader_options: ReaderOptions) -> None:
        if len(reader_options.text_column or ()) > 2:
            raise DataError("--text-column names one column, or two for a pair of sentences.")
        overrides = {name: value for name in _STORED_FLAGS if (value := getattr(reader_options, name)) is not None}
        if reader_options.classes:
            overrides["class_names"] = get_class_names(loaded, reader_options)
        self.preprocessing: Preprocessing = get_preprocessing(loaded.model).model_copy(update=overrides)
        """The values in the model's checkpoint, each overridden by its flag."""
        self.reader_options = replace(reader_options, **self.preprocessing.model_dump(include=set(_STORED_FLAGS)))
        self.loaded, self.model = loaded, loaded.model

    def load_shuffled(self, source: PathLike, samples: int, seed: int, labelled: bool = False) -> Batches:
        """All of the data, shuffled. Reading the first `samples` samples loads only those into memory."""
        return self._load_batches(str(source), SampleDraw(samples, seed), labelled)

    def load_in_order(self, source: PathLike) -> Batches:
        """All of the data, with its labels if it has any that the model predicts."""
        return self._load_batches(str(source), None, True)

    def _load_batches(self, source: str, draw: SampleDraw | None, labelled: bool) -> Batches:
        if is_factory(source):
            return load_factory_batches(source, self.reader_options.batch_size, shuffle=draw is not None)
        table = open_table(source, self.reader_options, "train" if draw else None)
        roles = self._find_input_columns(table)
        rows, batch_size = Rows(table, dict(roles), draw), self.reader_options.batch_size
        if "chat" in roles:
            tokenizer = TextEncoder(self.loaded, self.reader_options).tokenizer
            encoder = ChatEncoder.from_model(self.model, tokenizer, self.reader_options.max_length)
            return SampleBatches(rows, encoder.encode_rows, batch_size)
        if "image" in roles:
            encode = create_image_encoder(self.loaded, self.reader_options, table.path.parent)
        elif "text" not in roles:
            encode = _create_array_encoder(roles)
        elif (text_encoder := TextEncoder(self.loaded, self.reader_options)).is_causal_lm:
            return BlockBatches(rows, text_encoder, batch_size)
        else:
            encode, batch_size = text_encoder.encode_padded, batch_size if text_encoder.padding_side else 1
        class_names = self.preprocessing.class_names or get_class_names(self.loaded, self.reader_options)
        batches = SampleBatches(rows, encode, batch_size, class_names=class_names)
        return self._attach_labels(batches) if labelled and self.reader_options.labels else batches

    def _find_input_columns(self, table: Table) -> Roles:
        """The column indices of each model input."""
        backbone = get_backbone(self.model)
        role = {"pixel_values": "image", "input_ids": "text"}.get(getattr(backbone, "main_input_name", ""))
        if self.loaded.torchvision_weights or hasattr(self.model, "pretrained_cfg"):
            role = "image"
        reads_chats = isinstance(detect_task(self.model), CausalLMTask) and not self.reader_options.text_column
        if reads_chats and (columns := table.find_chat_columns()):
            return {"chat": columns}
        if isinstance(table, ArrayTable):
            roles = table.find_inputs(list(get_forward_parameters(backbone)))
            first_columns = next(iter(roles.values()))
            array = table.arrays[first_columns[0]]
            if len(roles) == 1 and array.dtype == np.uint8 and array.ndim in (3, 4):
                return {"image": first_columns}
            return {"text": first_columns} if role == "text" and array.dtype.kind == "U" else roles
        is_seq2seq = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        if (role is None and not table.find_columns("image")) or (is_seq2seq and backbone.can_generate()):
            raise ModelError(
                f"Secateur cannot turn '{table.path}' into inputs for a {type(self.model).__name__}. Make "
                "its batches in a function, and pass --data file.py:function."
            )
        return {role or "image": table.find_columns(role or "image", required=True)}

    def _infer_class_count(self, batches: SampleBatches) -> int:
        """The number of classes, from the output shape. 0 unless the model is a single-label classifier."""
        if is_sentence_model(self.model):
            return 0
        first_row = next(batches.rows.table.read_rows(batches.rows.roles))
        batch = BatchReader(self.model).convert_batch(batches.encode([first_row]))
        outputs = run_forward(self.model, batch)
        scores, config = batch.select_output(outputs), getattr(self.model, "config", None)
        is_embedding = getattr(self.model, "num_classes", None) == 0 or (
            hasattr(self.model, "main_input_name") and getattr(outputs, "logits", scores[:0]) is not scores
        )
        is_other_task = getattr(config, "problem_type", None) in ("regression", "multi_label_classification")
        return 0 if is_embedding or is_other_task or scores.ndim != 2 else max(2, scores.shape[1])

    def _attach_labels(self, batches: SampleBatches) -> SampleBatches:
        table = batches.rows.table
        if not (column := table.find_columns("label")):
            return batches
        if not (class_count := self._infer_class_count(batches)):
            warn(f"The labels in '{table.path}' are not used: the model does not predict one class per sample.")
            return batches
        class_index = ClassIndex(batches.class_names, class_count, table.path)
        labels = table.read_rows({"label": column})
        if isinstance(table, ImageFolder):
            class_index.map_directories(table.class_directories)
            for _ in labels:  # raises for an image outside the class directories
                pass
        else:
            class_index.map_column(labels, table.get_class_names(column[0]))
        batches.rows.roles["label"] = column
        return replace(batches, class_index=class_index, class_names=class_index.names)
