"""From the texts of --set to keyword arguments for the user's function."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensoracle_cli.errors import InputError, listing

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def keywords_for(function: Callable[..., Any], file: str, settings: Mapping[str, str]) -> dict[str, Any]:
    further = list(inspect.signature(function).parameters.values())[1:]
    named = {p.name: p for p in further if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name != "precision"}
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in further)
    for name in settings:
        if name == "precision" or (name not in named and not takes_any):
            raise InputError(f"{file} has no setting {name!r}", hint=f"Its settings are: {listing(named)}.")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in settings:
            raise InputError(f"{file} needs a value for {name!r}", hint=f"Pass --set {name}=VALUE.")
    return {name: _value(name, text, named.get(name)) for name, text in settings.items()}


def _value(name: str, text: str, parameter: inspect.Parameter | None) -> Any:
    """The type comes from the annotation, else from the default, else from the look of the text."""
    readers: dict[str, Callable[[str], Any]] = {
        "bool": lambda word: _BOOLEANS[word.lower()],
        "int": int,
        "float": float,
        "str": str,
        "Path": Path,
    }
    if parameter:
        annotated = str(getattr(parameter.annotation, "__name__", parameter.annotation)).removesuffix(" | None")
        kind = next(
            (kind for kind in (annotated.rpartition(".")[2], type(parameter.default).__name__) if kind in readers), None
        )
        # `scale=1` is as likely to be a float as an int.
        if kind and (kind != "int" or annotated == "int"):
            try:
                return readers[kind](text)
            except (ValueError, KeyError):
                raise InputError(f"--set {name} takes a value of type {kind}, not {text!r}") from None
    for kind in ("int", "float"):
        with suppress(ValueError):
            return readers[kind](text)
    return {"true": True, "false": False}.get(text.lower(), text)
