"""A Compose file's services are read as containers."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import yaml

from snugllm.compat.launches.containers import Container, Published, read_variables
from snugllm.compat.launches.reading import Reading, require_shallow
from snugllm.compat.launches.shell.expansion import Expander
from snugllm.compat.launches.shell.state import State
from snugllm.compat.launches.shell.syntax import parse_exactly
from snugllm.compat.launches.words import Word, guarded, unresolved, unset
from snugllm.spec.errors import BadInputError

_SERVICES = re.compile(r"""^[ {]*["']?services["']?[ ]*:""", re.MULTILINE)
_ONLY_FOR_A_SHELL = re.compile(r'\$\$|\$(?![A-Za-z_{])|[\\"`]')

_Fields = dict[str, yaml.Node]


def is_compose(text: str) -> bool:
    """A script that writes a Compose file has the same line, but in a here-document."""
    found = _SERVICES.search(text.lstrip("\ufeff").replace("\r", "\n"))
    return found is not None and not re.search(r"<<-? *['\"]?[A-Za-z_]", text[: found.start()])


class ComposeFile:
    """It walks YAML's nodes, so values stay as they were written, and aliases are never copied."""

    def __init__(self, text: str, folder: Path, environment: Mapping[str, str], reading: Reading) -> None:
        self._root = _parse(text)
        self._folder = folder
        self._reading = reading
        self._state = State(environment)
        self._expander = Expander(self._state, reading, lambda _: "")
        if (folder / ".env").is_file():
            for name, value in read_variables(Word(str(folder / ".env")), reading, called=".env").items():
                self._state.variables.setdefault(name, (self._in_file(value),))

    def containers(self) -> list[Container]:
        top = self._fields(self._root)
        if "include" in top:
            self._reading.warnings.append("Snug does not read the Compose files that this one includes.")
        services = self._fields(top.get("services"))
        return [self._container(name, self._service(name, services)) for name in services]

    def _service(self, name: str, services: _Fields) -> _Fields:
        """Return a service's fields, with those of the one that it extends."""
        fields = self._fields(services[name])
        if "extends" not in fields:
            return fields
        link = self._fields(fields["extends"])
        parent = self._text(link.get("service", fields["extends"]))
        if "file" in link or parent not in services:
            raise BadInputError(
                f"The service {name} extends one that is not in this file. "
                "Give --from-command the output of `docker compose config`."
            )
        with self._reading.nested():
            inherited = self._service(parent, services)
        for key in fields.keys() & inherited.keys() & {"environment", "env_file", "volumes", "ports"}:
            both = [*self._items(inherited[key]), *self._items(fields[key])]
            fields[key] = yaml.SequenceNode("", both)
        return inherited | fields

    def _container(self, name: str, fields: _Fields) -> Container:
        container = Container(
            name=name,
            image=self._text(fields.get("image")),
            entrypoint=self._words(fields.get("entrypoint")),
            command=self._words(fields.get("command")),
            variables=self._variables(name, fields),
            folder=self._text(fields.get("working_dir")) or "/",
            shares_network=self._text(fields.get("network_mode")) == "host",
        )
        for volume in self._items(fields.get("volumes")):
            if long := self._fields(volume):
                container.mount(
                    self._text(long.get("source")), self._text(long.get("target")), folder=str(self._folder)
                )
            else:
                container.mount_short(self._text(volume), folder=str(self._folder))
        for port in self._items(fields.get("ports")):
            if long := self._fields(port):
                parts = (Word(self._text(long.get(key))) for key in ("host_ip", "published", "target"))
                container.ports.append(Published(*parts))
            else:
                container.publish_short(self._text(port))
        return container

    def _variables(self, service: str, fields: _Fields) -> dict[str, str]:
        variables: dict[str, str] = {}
        for file in self._items(fields.get("env_file")):
            path = Word(str(PurePosixPath(self._folder, self._text(self._fields(file).get("path", file)))))
            listed = read_variables(path, self._reading, called=f"an env_file of the service {service}")
            variables |= {name: self._in_file(value) for name, value in listed.items()}
        for item in self._items(fields.get("environment")):
            if isinstance(item, yaml.MappingNode):
                for name, node in self._fields(item).items():
                    variables[name] = self._passed_on(name) if _is_null(node) else self._text(node)
            else:
                name, has_value, value = self._text(item).partition("=")
                variables[name] = value if has_value else self._passed_on(name)
        return {name: guarded(name, value) for name, value in variables.items()}

    def _passed_on(self, name: str) -> str:
        return self._state.text(name) if name in self._state.variables else unset(name)

    def _words(self, node: yaml.Node | None) -> list[str]:
        """Compose splits a command that is one string as a shell would, but expands nothing more."""
        if not isinstance(node, yaml.ScalarNode):
            return [self._text(item) for item in self._items(node)]
        try:
            return shlex.split(re.sub(r"(?<!\S)\\(?=\s|$)", " ", self._text(node)))
        except ValueError:
            raise BadInputError(
                f"The command at line {_line(node)} of the Compose file has an unclosed quote."
            ) from None

    def _fields(self, node: yaml.Node | None) -> _Fields:
        """Return a mapping's values by their keys, with those that `<<` merges into it."""
        if not isinstance(node, yaml.MappingNode):
            return {}
        self._reading.spend(steps=len(node.value))
        fields = {key.value: value for key, value in node.value if isinstance(key, yaml.ScalarNode)}
        with self._reading.nested():
            for merged in self._items(fields.pop("<<", None)):
                fields = self._fields(merged) | fields
        return fields

    def _items(self, node: yaml.Node | None) -> list[yaml.Node]:
        if node is None or _is_null(node):
            return []
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        self._reading.spend(steps=len(items))
        return list(items)

    def _text(self, node: yaml.Node | None) -> str:
        if node is None or _is_null(node):
            return ""
        if not isinstance(node, yaml.ScalarNode):
            return unresolved(f"line {_line(node)} of the Compose file, which needs quotes to be text")
        return self._interpolated(node.value)

    def _in_file(self, value: str) -> str:
        """A bare $ in a file of variables is more often part of a key than a variable."""
        return self._interpolated(value) if "${" in value else value

    def _interpolated(self, text: str) -> str:
        """Compose's `${...}` is a part of the shell's, so the text is read as a string in double quotes."""
        self._reading.spend(characters=len(text))
        if "$" not in text:
            return text
        quoted = _ONLY_FOR_A_SHELL.sub(lambda found: f"\\{found[0][0]}", text)
        root = parse_exactly(f'x "{quoted}"\n')
        if root.has_error:
            return unresolved("a ${...} in the Compose file that is not closed, or that holds braces")
        return self._expander.text(root.children[0].children_by_field_name("argument"))


def _parse(text: str) -> yaml.Node | None:
    depth = 0
    text = text.rstrip("\x1a").replace("\u00a0", " ")  # Web pages indent with spaces that do not break.
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            require_shallow(depth)
        documents = [each for each in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(each)]
    except yaml.YAMLError as error:  # Its own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        has_tab = mark and "\t" in text[mark.index : mark.index + 1]
        cause = "YAML takes no tab there, so use spaces" if has_tab else "Check its indentation, quotes and characters"
        raise BadInputError(f"The Compose file is not valid YAML{place}. {cause}.") from None
    if len(documents) > 1:
        raise BadInputError("The Compose file has several documents. Give the output of `docker compose config`.")
    return documents[0] if documents else None


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1
