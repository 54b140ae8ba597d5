"""The export formats. Each writes a program to a file, and returns a function that runs that file."""

from pathlib import Path
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.utils._sympy.printers import PythonPrinter

from secateur.core.batch import Batch, Runner
from secateur.core.nested import list_tensors
from secateur.core.settings import CPU
from secateur.export.guards import Condition, get_size_symbols
from secateur.export.onnx import convert_to_onnx
from secateur.export.onnx_guards import add_guard_nodes
from secateur.export.program import Program
from secateur.export.session import open_session, run_session


class OnnxWriter:
    description = "ONNX"

    def __init__(self, program: Program) -> None:
        self.program, self.onnx_program = program, convert_to_onnx(program)

    def add_guards(self, condition: Condition) -> None:
        add_guard_nodes(self.onnx_program.model.graph, condition, get_size_symbols(self.program))

    def write_file(self, path: Path) -> Runner:
        self.onnx_program.save(path, external_data=False)
        session, call = open_session(path), self.program.call
        return lambda batch: run_session(session, call.build_feeds(batch))


class ProgramWriter:
    description = "a torch.export program"

    def __init__(self, program: Program) -> None:
        self.program, exported = program, program.exported
        # The example is the user's data, and stack traces hold the paths and lines of the user's source.
        for tensor in list_tensors(exported.example_inputs):
            tensor.zero_()
        for module in exported.graph_module.modules():
            if isinstance(module, torch.fx.GraphModule):
                for node in module.graph.nodes:
                    node.meta.pop("stack_trace", None)
        exported._guards_code = []

    def add_guards(self, condition: Condition) -> None:
        """`ExportedProgram.module()` asserts each of these expressions, with the inputs in `L`."""
        symbols = {
            symbol: sympy.Symbol(f"L['{name}'].size()[{dim}]", **symbol.assumptions0)
            for symbol, (name, dim) in get_size_symbols(self.program).items()
        }
        guards = sympy.And.make_args(condition.xreplace(symbols).to_nnf(simplify=False))
        self.program.exported._guards_code = sorted(map(PythonPrinter().doprint, guards))

    def write_file(self, path: Path) -> Runner:
        with path.open("wb") as file:  # given a name, PyTorch requires a lower-case suffix
            torch.export.save(self.program.exported, file)
        with path.open("rb") as source, CPU:  # deserialisation fails under another default device
            module = torch.export.load(source).module()

        def run_batch(batch: Batch) -> Any:
            args, kwargs = self.program.call.build_arguments(batch)
            return module(*args, **kwargs)

        return run_batch


FORMATS: dict[str, type[OnnxWriter | ProgramWriter]] = {".onnx": OnnxWriter, ".pt2": ProgramWriter}
