import ast
from collections import defaultdict
from pathlib import Path

import snugllm

PACKAGE = Path(snugllm.__file__).parent


def test_no_class_name_is_used_twice():
    """A reader who searches for a class finds one. A leading underscore does not make another name."""
    places = defaultdict(list)
    for file in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(file.relative_to(PACKAGE)))
    assert "LLM" in places
    assert {name: files for name, files in places.items() if len(files) > 1} == {}
