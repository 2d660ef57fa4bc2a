"""Certify gradient rules: the catalogue's, or your own.

This is a sweep whose config comes from the command line. Verdicts are stored in refgrad's cache,
and reused while the code, the libraries and the device are unchanged. Your own function must also
trace to the same program, and call nothing outside it.

examples:
  refgrad certify
  refgrad certify softmax loss 'arc*' --dtype float16 --dtype float64
  refgrad certify normalization --order 2 --check vmap --backend gpu
  refgrad certify my_ops.py:swish
  refgrad certify kernels.py:attention --arg 't d' --arg 't d' --arg 't d' \\
      --dim t=1,127,128 --dim d=16 --kwarg causal=true --shrink
"""

import argparse
import tomllib
from typing import Any

from refgrad.certifier import CHECKS
from refgrad.cli.running import TARGET_HELP, add_run_options, run_jobs, stay_on_the_host
from refgrad.sweeps.config.files import Sweep
from refgrad.sweeps.config.settings import Settings
from refgrad.sweeps.expansion import expand


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="*", metavar="TARGET", help=TARGET_HELP)
    dtypes = "a dtype to certify in; repeatable (default: float32 and bfloat16)"
    add("--dtype", dest="dtypes", action="extend", type=words, metavar="D", help=dtypes)
    add("--backend", metavar="cpu|gpu|tpu", help="where the rules run (default: cpu)")
    add("--order", type=int, metavar="1|2", help="2 also certifies second derivatives")
    checks = f"one more check, of {', '.join(CHECKS)}; repeatable"
    add("--check", dest="checks", action="extend", type=words, metavar="NAME", help=checks)
    add("--reference", metavar="TARGET", help="a plain function that computes the same values")
    add("--surrogate", metavar="TARGET", help="the function whose gradient the rule means to give")
    add("--seed", type=int, help="for the inputs and the sample (default: 0)")
    add("--timeout", type=float, metavar="SECONDS", help="for one case (default: 120)")
    add("--shrink", action="store_true", help="reduce a refuted case to a smallest failing shape")

    add = parser.add_argument_group("cases (each option but the last is repeatable)").add_argument
    cases = "only the op's Nth own case, counting from 0"
    add("--case", dest="cases", action="append", type=int, metavar="N", help=cases)
    args = "the next argument: a shape such as 'b t', or a table as in a config"
    add("--arg", dest="args", action="append", type=_argument, metavar="SHAPE", help=args)
    dims = "a dimension's sizes: t=8, t=1,127,128 or t=1..64"
    add("--dim", dest="dims", action="append", type=dimension, metavar="NAME=SIZES", help=dims)
    kwargs = "a keyword argument: causal=true"
    add("--kwarg", dest="kwargs", action="append", type=_keyword, metavar="NAME=VALUE", help=kwargs)
    argnums = "differentiate only this argument"
    add("--argnum", dest="argnums", action="append", type=int, metavar="N", help=argnums)
    add("--samples", type=int, metavar="N", help="run N seeded shapes of each case, not the grid")
    add_run_options(parser)


def run(options: argparse.Namespace) -> int:
    stay_on_the_host()
    table = {k: v for k, v in vars(options).items() if k in Settings.model_fields and v is not None}
    table["target"] = options.target or ["*"]
    table["dims"], table["kwargs"] = dict(options.dims or ()), {}
    for name, value in options.kwargs or ():
        table["kwargs"].setdefault(name, []).append(value)
    return run_jobs(expand([Sweep(Settings.read(table))]), options)


def words(text: str) -> list[str]:
    return text.split(",")


def _toml(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a TOML value: {error}") from error


def _argument(text: str) -> Any:
    return _toml(text) if text.startswith(("{", "[")) else text


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name.strip() and value.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name.strip(), value.strip()


def dimension(text: str) -> tuple[str, Any]:
    name, sizes = _assignment(text)
    return name, sizes if ".." in sizes else _toml(f"[{sizes.strip('[]')}]")


def _keyword(text: str) -> tuple[str, Any]:
    name, value = _assignment(text)
    if value.lower() in ("true", "false", "inf", "nan"):
        return name, _toml(value.lower())
    return name, value if value[0].isalpha() else _toml(value)
