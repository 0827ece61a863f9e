"""The JSON Schema of configs, for completion in editors and for the config reference."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from nnode import tasks
from nnode.config.code import IMPORT_PATH


class _ForEditors(GenerateJsonSchema):
    """pydantic's schema generator, without field titles, and accepting a model that leaves out its `kind`."""

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        """Return `anyOf` in place of `oneOf`, since a model without its `kind` matches several members."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema() -> dict[str, Any]:
    """Return the JSON Schema of configs, as a dict. The value of `task` selects the other settings."""
    classes = {name: tasks.config_class(name) for name in tasks.names()}
    references, definitions = models_json_schema(
        [(config, "validation") for config in classes.values()], schema_generator=_ForEditors
    )
    task = {
        "description": "What is learned.",
        "anyOf": [{"enum": list(classes)}, {"type": "string", "pattern": f"^{IMPORT_PATH.pattern}$"}],
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "nnode config",
        "type": "object",
        "required": ["task"],
        "properties": {"task": task},
        "allOf": [
            {
                "if": {"required": ["task"], "properties": {"task": {"const": name}}},
                "then": references[config, "validation"],
            }
            for name, config in classes.items()
        ],
        **definitions,
    }
