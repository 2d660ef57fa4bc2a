"""Reference vectors: certified cases as files that need neither JAX nor refgrad to read."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from refgrad.certifier.tracing.program import with_pullback
from refgrad.certifier.vectors import Expectation, expectation
from refgrad.core import Op
from refgrad.core.calls import OnArrays
from refgrad.core.dtypes import is_complex, is_inexact, needs_x64
from refgrad.core.partition import is_array, partition
from refgrad.sweeps.kinds.certification import Certification
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.records import Outcome, Verdict

FORMAT = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True, kw_only=True)
class Export(Certification):
    """Certifies a case and, if it passes, writes its tensors and its entry for the manifest."""

    folder: Path
    stablehlo: bool = False

    @property
    def stem(self) -> str:
        assert self.target.rule
        return f"{self.target.rule.op.name}.{self.number}.{self.dtype}"

    def run(self) -> Outcome:
        outcome = super().run()
        if outcome.verdict is Verdict.CERTIFIED and not self.write():
            reason = "neither oracle finds the whole gradient of the op's own forward"
            return Outcome(verdict=Verdict.UNSUPPORTED, reason=reason)
        return outcome

    def write(self) -> bool:
        """The specification's numbers, if it has them. The rule runs only at a marked kink."""
        rule, case = self.target.rule, self.case()
        assert rule
        with jax.enable_x64(needs_x64(self.dtype)):
            drawn = case.draw(self.dtype, self.seed)
            plain = OnArrays(rule.specification, *drawn, rule.op)
            ruled = None if case.smooth else OnArrays(rule.function, *drawn, rule.op)
            expected = expectation(plain.flat, (*plain.arrays,), self.seed, ruled and ruled.flat)
            if case.smooth and any(np.isnan(x).any() for x in expected.gradients):
                return False
            entry = self._write_tensors(rule.op, drawn, plain, expected)
            if self.stablehlo:
                entry["stablehlo"] = self._write_stablehlo(plain, expected)
        (self.folder / f"{self.stem}.json").write_text(json.dumps(entry, allow_nan=False))
        return True

    def _write_tensors(
        self, op: Op, drawn: tuple, call: OnArrays, expected: Expectation
    ) -> dict[str, Any]:
        """Returns the manifest's entry."""
        case, arrays = self.case(), call.arrays
        given = op.signature.bind(*drawn[0], **drawn[1]).arguments
        inputs = list(_inputs(op, given))
        results = jax.tree.leaves(jax.eval_shape(call.flat, *arrays))
        outputs = [i for i, y in enumerate(results) if is_inexact(y)]
        variables = [position for (position, _), x in zip(inputs, arrays) if is_inexact(x)]
        tensors = {
            f"{kind}.{position}": x
            for kind, positions, values in (
                ("input", [position for position, _ in inputs], arrays),
                ("cotangent", outputs, expected.cotangents),
                ("output", outputs, expected.outputs),
                ("gradient", variables, expected.gradients),
                ("tolerance", variables, expected.tolerances),
            )
            for position, x in zip(positions, values, strict=True)
        }
        entry: dict[str, Any] = {
            "op": op.name,
            "dtype": self.dtype,
            "case": str(case),
            "kwargs": {name: _plain(x) for name, x in given.items() if not partition(x)[0]},
            "inputs": {f"input.{position}": name for position, name in inputs},
            "complex": [name for name, x in tensors.items() if is_complex(x)],
            "kink": expected.at_kink or not case.smooth,
            "file": f"{self.stem}.safetensors",
        }
        save_file({name: _stored(x) for name, x in tensors.items()}, self.folder / entry["file"])
        return entry

    def _write_stablehlo(self, plain: OnArrays, expected: Expectation) -> dict[str, str]:
        arrays = plain.arrays

        def forward(*arrays: Any) -> list:
            return jax.tree.leaves(plain.flat(*arrays))

        def backward(*given: Any) -> list:
            call = OnArrays(expected.function, given[: len(arrays)], {})
            function, variables, constants = call.split()
            return with_pullback(function)(variables, constants, list(given[len(arrays) :]))[1]

        files = {}
        for program, args in ((forward, arrays), (backward, arrays + expected.cotangents)):
            files[program.__name__] = name = f"{self.stem}.{program.__name__}.mlir"
            text = jax.jit(program, keep_unused=True).lower(*args).as_text()
            (self.folder / name).write_text(text, encoding="utf-8")
        return files


def _inputs(op: Op, given: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each array's position in the signature, as "2", or "2.0" in a list, and its parameter."""
    for position, (name, parameter) in enumerate(op.signature.parameters.items()):
        value = given.get(name)
        if is_array(value):
            yield str(position), name
        elif isinstance(value, list | tuple):
            spread = parameter.kind is parameter.VAR_POSITIONAL
            for item, x in enumerate(value):
                if is_array(x):
                    yield str(position + item) if spread else f"{position}.{item}", name


def _stored(x: np.ndarray) -> np.ndarray:
    return np.stack([x.real, x.imag], -1) if is_complex(x) else np.array(x, order="C")


def _plain(option: Any) -> Any:
    if isinstance(option, list | tuple):
        return [_plain(item) for item in option]
    if isinstance(option, float) and not math.isfinite(option):
        return str(option)
    if isinstance(option, bool | int | float | str | None):
        return option
    return getattr(option, "__name__", None) or str(option)


def listed_files(folder: Path) -> list[Path]:
    """The files of the export that is in `folder`, its manifest first."""
    path = folder / MANIFEST
    if not path.exists():
        return []
    try:
        cases = json.loads(path.read_bytes())["cases"]
        names = [name for case in cases for name in _files(case)]
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{path} is not refgrad's manifest. Export to another folder.") from error
    return [path, *(folder / Path(name).name for name in names)]


def publish(jobs: Sequence[Export], staging: Path, folder: Path) -> int:
    """Replace the export in `folder` by the staged one. The manifest goes first and comes last."""
    entries = (staging / f"{job.stem}.json" for job in jobs)
    cases = [json.loads(entry.read_bytes()) for entry in entries if entry.exists()]
    for path in listed_files(folder):
        path.unlink(missing_ok=True)
    (staging / MANIFEST).write_text(json.dumps({"format": FORMAT, "cases": cases}, indent=1) + "\n")
    for name in [*(name for case in cases for name in _files(case)), MANIFEST]:
        (staging / name).replace(folder / name)
    return len(cases)


def _files(case: dict[str, Any]) -> list[str]:
    return [case["file"], *case.get("stablehlo", {}).values()]
