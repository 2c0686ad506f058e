"""Turns a plain function into a tool that a model can call."""

import inspect
import json
from collections.abc import Callable
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError, validate_call

Tool = Callable[..., str]


def definition_of(function: Tool) -> dict[str, Any]:
    """Its name, its docstring, and the schema of its annotated parameters."""
    schema = TypeAdapter[Any](cast(Any, function)).json_schema()
    schema["properties"] = {
        name: {key: value for key, value in about.items() if key != "title"}
        for name, about in schema["properties"].items()
    }
    described = {"name": function.__name__, "description": inspect.getdoc(function) or ""}
    return {"type": "function", "function": described | {"parameters": schema}}


def answer_of(function: Tool, arguments: str) -> str:
    """Wrong arguments are the model's mistake, and it is told so."""
    try:
        given = {**json.loads(arguments or "{}")}
    except (ValueError, TypeError):
        return "Error: the arguments are not a JSON object."
    try:
        return str(validate_call(function)(**given))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        return f"Error: {'; '.join(problems)}."
