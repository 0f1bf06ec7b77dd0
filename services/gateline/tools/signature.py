"""Derives a tool's schemas from its function's annotations, and converts JSON to its arguments."""

import inspect
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import orjson
from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaError, SchemaValidator

from gateline.core.arguments import ArgumentResolver, apply_substitutions
from gateline.core.validation import format_problem
from gateline.tools.annotated_schema import AnnotatedSchemaGenerator, collect_field_names
from gateline.tools.binary import require_base64
from gateline.tools.call import Call, current_call
from gateline.tools.comparison import ValueComparator, ValueDifference
from gateline.tools.conversion_limit import check_conversion_steps, has_ambiguous_union
from gateline.tools.errors import ToolDefinitionError, ToolRefusal, convert_refusals
from gateline.tools.key_normalization import check_key_is_normalized, check_key_type
from gateline.tools.stable_schema import StableSchemaGenerator

_MAX_DETAIL_LENGTH = 400
_SCHEMA_ERRORS = (PydanticUserError, PydanticUndefinedAnnotation, SchemaError, NameError)


class ToolSignature:
    def __init__(self, signature: inspect.Signature, key_arguments: Collection[str]) -> None:
        """`key_arguments` are the idempotency key's arguments, by their names in the input schema."""
        declared = signature.parameters.values()
        self._call_parameter_names = [
            parameter.name for parameter in declared if parameter.annotation is Call
        ]
        self.positional_names = [
            parameter.name for parameter in declared if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in declared
            if parameter.annotation is not Call
        ]
        self.parameter_names = [parameter.name for parameter in parameters]
        try:
            adapter = _build_adapter(parameters)
            schema = require_base64(adapter.core_schema)
            self.input_schema = StableSchemaGenerator().generate(schema)
            self.annotated_schema = AnnotatedSchemaGenerator().generate(schema)
            unaliased_schema = (
                StableSchemaGenerator(by_alias=False).generate(schema) if key_arguments else self.input_schema
            )
        except _SCHEMA_ERRORS as error:
            raise _describe_schema_error(parameters, error) from None
        # A model's prebuilt validator would ignore the changes to its schema.
        self._validator = (
            adapter.validator
            if schema is adapter.core_schema
            else SchemaValidator(schema, _use_prebuilt=False)
        )
        self.output_schema = _build_output_schema(signature.return_annotation)
        names = zip(self.input_schema["properties"], unaliased_schema["properties"], strict=True)
        self._key_parameters = {name: parameter for name, parameter in names if name in key_arguments}
        for name in self._key_parameters:
            check_key_type(name, self.input_schema)
        self._comparator = ValueComparator(collect_field_names(schema))
        self._resolver = ArgumentResolver(
            orjson.loads(orjson.dumps(self.annotated_schema)), is_annotated=True
        )
        self._has_ambiguous_union = has_ambiguous_union(self._resolver.validator.graph)

    def convert_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns the function's keyword arguments for the current call, or raises `ToolRefusal`."""
        try:
            converted = self._convert_and_verify(arguments)
        except ValidationError as error:
            first_error = error.errors(include_url=False, include_input=False)[0]
            detail = f"at /{'/'.join(map(str, first_error['loc']))}: {first_error['msg']}"
            raise ToolRefusal(detail[:_MAX_DETAIL_LENGTH]) from None
        except ToolRefusal:
            raise
        except Exception as error:
            raise ToolRefusal(f"the arguments could not be converted ({type(error).__name__})") from error
        for name in self._call_parameter_names:
            converted[name] = current_call()
        return converted

    def _convert_and_verify(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._has_ambiguous_union:
            check_conversion_steps(self._resolver.validator.graph, arguments)
        with convert_refusals():
            effective = self._resolver.resolve_arguments(arguments).values
        # Convert the original arguments, so a model knows which fields were set and a Decimal its scale.
        # Use JSON mode, in which even a strict model accepts a string for a date or a Decimal.
        converted: dict[str, Any] = self._validator.validate_json(orjson.dumps(arguments))
        for name, parameter in self._key_parameters.items():
            check_key_is_normalized(name, arguments[name], converted[parameter])
        if difference := self._comparator.compare_arguments(effective, converted):
            raise ToolRefusal(
                format_problem(difference.path, self._suggest_correction(arguments, difference))
            )
        return converted

    def _suggest_correction(self, arguments: dict[str, Any], difference: ValueDifference) -> str:
        """Suggests a value only if it would be accepted: a validator may return a record or a secret."""
        path = difference.path
        for base in (
            (arguments, self._resolver.resolve_arguments(arguments).values) if difference.is_printable else ()
        ):
            with suppress(Exception):
                corrected = apply_substitutions(base, [(path, difference.converted)])
                converted = self._validator.validate_json(orjson.dumps(corrected))
                effective = self._resolver.resolve_arguments(corrected).values
                remaining = self._comparator.compare_arguments(effective, converted)
                is_accepted = remaining is None or remaining.path[: len(path)] != path
                if is_accepted and self._resolver.validator.find_problem(corrected) is None:
                    text = orjson.dumps(difference.converted).decode()
                    return f"the policy must see what the tool receives, so write it as {text}"
        return (
            "the tool's types change or drop this value, so the policy cannot see what the tool receives:"
            " leave it out, or convert it inside the function"
        )


def _build_adapter(parameters: list[inspect.Parameter]) -> TypeAdapter[dict[str, Any]]:
    # pydantic validates a call of this stub, so conversion never runs the tool itself.
    def collect_arguments(**arguments: Any) -> dict[str, Any]:
        return arguments

    stub: Any = collect_arguments
    stub.__signature__ = inspect.Signature(parameters)
    stub.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(stub)
    adapter.rebuild()  # Raises if an annotation is undefined.
    return adapter


def _describe_schema_error(parameters: list[inspect.Parameter], error: Exception) -> ToolDefinitionError:
    """pydantic's errors do not name the parameter, so this finds the first one that fails alone."""
    subject = "an argument"
    for parameter in parameters:
        try:
            _build_adapter([parameter]).json_schema(schema_generator=StableSchemaGenerator)
        except _SCHEMA_ERRORS as parameter_error:
            subject, error = f"argument {parameter.name!r}", parameter_error
            break
    if isinstance(error, SchemaError):
        return ToolDefinitionError(f"the constraints of {subject} cannot be used: {error}")
    cause = getattr(error, "message", str(error)).partition(". ")[0]
    return ToolDefinitionError(f"the type of {subject} has no JSON form: {cause}")


def _build_output_schema(annotation: Any) -> dict[str, Any]:
    try:
        return TypeAdapter(annotation).json_schema(
            mode="serialization", schema_generator=StableSchemaGenerator
        )
    except _SCHEMA_ERRORS:
        return {}  # The output schema is informational, so a type without one is not an error.
