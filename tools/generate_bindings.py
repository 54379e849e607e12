"""Write `anydnn.cudnn.api` from the installed cuDNN headers, or check it against them.

Only names, values and signatures are carried over. Needs pcpp and pycparser.
"""

import argparse
import ast
import io
import keyword
import operator
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pcpp  # type: ignore[import-untyped]
from cuda.pathfinder import find_nvidia_header_directory
from pycparser import CParser, c_ast  # type: ignore[import-untyped]

OUTPUT = Path(__file__).parents[1] / "src" / "anydnn" / "cudnn" / "api.py"
WIDTH = 100

# C type: (how a parameter is annotated, its ctypes name).
SCALARS = {
    "char": ("Int", "c_char"),
    "int": ("Int", "c_int"),
    "int32_t": ("Int", "c_int32"),
    "unsigned": ("UInt", "c_uint"),
    "unsigned int": ("UInt", "c_uint"),
    "uint32_t": ("UInt", "c_uint32"),
    "int64_t": ("Int64", "c_int64"),
    "uint64_t": ("UInt64", "c_uint64"),
    "unsigned long long": ("UInt64", "c_uint64"),
    "size_t": ("Size", "c_size_t"),
    "float": ("Float", "c_float"),
    "double": ("Double", "c_double"),
    "libraryPropertyType": ("Int", "c_int"),
}

# Stands in for the C and CUDA headers that cuDNN's include and its wheel lacks.
PRELUDE = """
typedef int int32_t, uint32_t, int64_t, uint64_t, size_t, libraryPropertyType;
typedef void *cudaStream_t, *cudaGraph_t;
#include "cudnn.h"
"""

PREAMBLE = '''\
"""The C API of cuDNN, under its C names.

A function that returns a status in C returns nothing here, and raises `anydnn.CudnnError`
unless the status is success. One that the loaded cuDNN lacks raises `anydnn.LibraryError`.

Written by tools/generate_bindings.py. Do not edit.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

import ctypes
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Final, TypeAlias

from anydnn.cudnn._calls import bind

if TYPE_CHECKING:
    from anydnn.cudnn._calls import (
        Address,
        Double,
        Float,
        Int,
        Int64,
        Out,
        OutArray,
        Pointer,
        Size,
        UInt,
        UInt64,
    )
'''

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "<<": operator.lshift,
    "|": operator.or_,
}

# Pointers that keep their C names, so that one kind can be told from another.
OPAQUE = re.compile(r"cudnn(Handle|\w+Descriptor)_t")

# Typed pointers that lead to device memory, as function.parameter.
ON_DEVICE = re.compile(r"\w+\.dev\w+|cudnnCTCLoss_v8\.\w+|cudnnGnn\w+\.(?!graph$|params$)\w+")

# Names whose values are meant to change with each release.
MOVING = re.compile(r"CUDNN_(?!ATTR_)\w*(VERSION|MAJOR|MINOR|PATCH|PATCHLEVEL|_NUMBER|_COUNTS?)")


class Preprocessor(pcpp.Preprocessor):  # type: ignore[misc]
    def on_include_not_found(self, malformed: bool, system: bool, folder: str, path: str) -> Any:
        if system:
            raise pcpp.OutputDirective(pcpp.Action.IgnoreAndRemove)
        raise FileNotFoundError(Path(folder, path))


class Headers:
    """The declarations in one cuDNN's headers, as Python source."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.preprocessor = Preprocessor()
        self.preprocessor.line_directive = None
        self.preprocessor.add_path(str(folder))
        self.preprocessor.parse(PRELUDE)
        text = io.StringIO()
        self.preprocessor.write(text)
        if self.preprocessor.return_code:
            raise ValueError(f"cannot preprocess the headers in {folder}")
        self.nodes = CParser().parse(text.getvalue()).ext
        self.typedefs = {n.name: n.type for n in self.nodes if isinstance(n, c_ast.Typedef)}
        self.enumerators: dict[str, int] = {}
        self.version = int(self.macro("CUDNN_VERSION"))

    def source(self) -> str:
        types, functions = list(self.types()), list(self.functions())
        constants = "".join(f"{name}: Final = {value!r}\n" for name, value in self.constants())
        aliases = "".join(
            f"    {name}: TypeAlias = Address\n" for name in self.typedefs if OPAQUE.fullmatch(name)
        )
        return "\n\n".join([f"{PREAMBLE}\n{aliases}\n{constants}", *types, *functions])

    def evaluate(self, node: Any) -> Any:
        match node:
            case c_ast.Constant(type="float" | "double"):
                return float(node.value.rstrip("fF"))
            case c_ast.Constant():
                return int(node.value.rstrip("uUlL"), 0)
            case c_ast.ID():
                return self.enumerators[node.name]
            case c_ast.UnaryOp(op="-"):
                return -self.evaluate(node.expr)
            case c_ast.BinaryOp():
                return OPERATORS[node.op](self.evaluate(node.left), self.evaluate(node.right))
        raise ValueError(f"cannot evaluate {node}")

    def macro(self, name: str) -> Any:
        tokens = self.preprocessor.expand_macros(self.preprocessor.tokenize(name))
        text = "".join(token.value for token in tokens)
        return self.evaluate(CParser().parse(f"int value = {text};").ext[0].init)

    def constants(self) -> Iterator[tuple[str, float]]:
        for name, macro in self.preprocessor.macros.items():
            if name.startswith("CUDNN_") and macro.arglist is None and macro.value:
                yield name, self.macro(name)

    def types(self) -> Iterator[str]:
        for name, node in self.typedefs.items():
            match node.type:
                case c_ast.Enum(values=values):
                    lines, value = [f"class {name}(IntEnum):"], -1
                    for member in values.enumerators:
                        value = value + 1 if member.value is None else self.evaluate(member.value)
                        self.enumerators[member.name] = value
                        lines.append(f"    {member.name} = {value}")
                    yield "\n".join(lines) + "\n"
                case c_ast.Struct(decls=fields) if fields:
                    rows = "".join(f'        ("{f.name}", {self.ctype(f.type)}),\n' for f in fields)
                    yield f"class {name}(ctypes.Structure):\n    _fields_ = (\n{rows}    )\n"

    def ctype(self, node: Any) -> str:
        """The ctypes type that stores a C type."""
        if isinstance(node, c_ast.PtrDecl):
            return "ctypes.c_void_p"
        if isinstance(node, c_ast.ArrayDecl):
            return f"{self.ctype(node.type)} * {self.evaluate(node.dim)}"
        name = " ".join(node.type.names)
        if name in SCALARS:
            return f"ctypes.{SCALARS[name][1]}"
        match self.typedefs[name].type:
            case c_ast.Enum():
                return "ctypes.c_int"
            case c_ast.Struct():
                return name
        return self.ctype(self.typedefs[name])

    def annotation(self, node: Any, on_device: bool = False) -> str:
        """The annotation of a parameter, from which `bind` reads its C type."""
        if isinstance(node, c_ast.PtrDecl | c_ast.ArrayDecl):
            match node.type:
                case c_ast.TypeDecl(type=c_ast.IdentifierType(names=[name])) if self.opaque(name):
                    return "Address"
                case c_ast.TypeDecl(type=c_ast.Struct()) | c_ast.FuncDecl():
                    return "Address"
            return "Address" if on_device else self.typed_pointer(node)
        name = " ".join(node.type.names)
        if name in SCALARS:
            return SCALARS[name][0]
        if self.is_enum(name) or OPAQUE.fullmatch(name):
            return name
        return self.annotation(self.typedefs[name])

    def typed_pointer(self, node: Any) -> str:
        """`Out` or `OutArray` if cuDNN writes numbers through it, else `Pointer`."""
        ctype = self.ctype(node.type)
        if "const" in node.type.quals or ctype == "ctypes.c_char":
            return f"Pointer[{ctype}]"
        if isinstance(node, c_ast.ArrayDecl) or ctype.endswith("Perf_t"):
            return f"OutArray[{ctype}]"
        match node.type:
            case c_ast.TypeDecl(type=c_ast.IdentifierType(names=[name])) if self.is_enum(name):
                return f"Annotated[Out[{ctype}], {name}]"
        return f"Out[{ctype}]"

    def is_enum(self, name: str) -> bool:
        return name in self.typedefs and isinstance(self.typedefs[name].type, c_ast.Enum)

    def opaque(self, name: str) -> bool:
        target = self.typedefs[name].type if name in self.typedefs else None
        return name == "void" or (isinstance(target, c_ast.Struct) and not target.decls)

    def introduced(self) -> dict[str, int]:
        """The release that added each function, where the comment before it says."""
        versions = {}
        for path in sorted(self.folder.glob("cudnn*.h")):
            text = path.read_text(encoding="utf-8")
            for comment, name in re.findall(
                r"/\*((?:(?!\*/).)*)\*/[\w\s*]*?\b(cudnn\w+)\s*\(", text, re.DOTALL
            ):
                if tag := re.search(r"@since cuDNN (\d+)\.(\d+)\.(\d+)", comment):
                    major, minor, patch = map(int, tag.groups())
                    versions[name] = major * 10000 + minor * 100 + patch
        return versions

    def functions(self) -> Iterator[str]:
        introduced = self.introduced()
        for node in self.nodes:
            if not (isinstance(node, c_ast.Decl) and isinstance(node.type, c_ast.FuncDecl)):
                continue
            parameters = [
                f"{p.name}{'_' * keyword.iskeyword(p.name)}: "
                + self.annotation(p.type, bool(ON_DEVICE.fullmatch(f"{node.name}.{p.name}")))
                for p in node.type.args.params
                if p.name or p.type.type.names != ["void"]
            ]
            parameters += ["/"] * bool(parameters)
            options = f"release={introduced.get(node.name, self.version)}"
            match node.type.type:
                case c_ast.TypeDecl(type=c_ast.IdentifierType(names=["cudnnStatus_t"])):
                    result = "None"
                case c_ast.TypeDecl(type=c_ast.IdentifierType(names=["void"])):
                    result, options = "None", f"{options}, restype=None"
                case c_ast.PtrDecl(type=c_ast.TypeDecl(type=c_ast.IdentifierType(names=["char"]))):
                    result, options = "bytes", f"{options}, restype=ctypes.c_char_p"
                case c_ast.TypeDecl(type=c_ast.IdentifierType(names=["size_t"])):
                    result, options = "int", f"{options}, restype=ctypes.c_size_t"
                case other:
                    raise ValueError(f"{node.name} returns an unknown type: {other}")
            text = f"def {node.name}({', '.join(parameters)}) -> {result}: ..."
            if len(text) > WIDTH:
                rows = "".join(f"    {parameter},\n" for parameter in parameters)
                text = f"def {node.name}(\n{rows}) -> {result}: ..."
            yield f"@bind({options})\n{text}\n"


def declarations(source: str) -> dict[str, str]:
    """The value, layout or signature behind each name in generated source."""
    found = {}
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ClassDef(body=[ast.Assign(targets=[ast.Name("_fields_")], value=fields)]):
                found[node.name] = ast.unparse(fields)
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if value and name != "_fields_":
                    found[name] = ast.unparse(value)
            case ast.FunctionDef(decorator_list=[ast.Call(keywords=[_, *restype])]):
                types = [p.annotation for p in node.args.posonlyargs if p.annotation]
                found[node.name] = ", ".join(ast.unparse(part) for part in [*types, *restype])
    return found


def drift(committed: str, generated: str) -> list[str]:
    """How the bindings disagree with a cuDNN: at all if it is theirs, else on a shared name."""
    ours, theirs = declarations(committed), declarations(generated)
    conflicts = [
        f"{name}: {ours[name]} in the bindings, {theirs[name]} in the headers"
        for name in sorted(ours.keys() & theirs.keys())
        if ours[name] != theirs[name] and not MOVING.fullmatch(name)
    ]
    if ours["CUDNN_VERSION"] == theirs["CUDNN_VERSION"] and committed != generated:
        conflicts.append(f"{OUTPUT.name} is not what tools/generate_bindings.py writes")
    return conflicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail on drift")
    parser.add_argument("--include", type=Path, help="the folder of cudnn.h (default: installed)")
    arguments = parser.parse_args()
    folder = arguments.include or find_nvidia_header_directory("cudnn")
    if folder is None or not Path(folder, "cudnn.h").is_file():
        parser.error(
            'found no cudnn.h: pip install "anydnn[cu13]", or give its folder as --include'
        )
    source = Headers(Path(folder)).source()
    if not arguments.check:
        OUTPUT.write_text(source, encoding="utf-8", newline="\n")
        return 0
    conflicts = drift(OUTPUT.read_text(encoding="utf-8"), source)
    print("\n".join(conflicts) or f"The bindings agree with the headers in {folder}")
    return bool(conflicts)


if __name__ == "__main__":
    sys.exit(main())
