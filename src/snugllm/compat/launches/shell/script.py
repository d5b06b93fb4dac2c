"""A script's statements are followed, to find the commands that it would run.

Where a condition cannot be decided, both ways are followed, and what differs between them is left unresolved.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath

from tree_sitter import Node

from snugllm.compat.launches.reading import Reading
from snugllm.compat.launches.shell import builtins
from snugllm.compat.launches.shell.assignments import Assignments
from snugllm.compat.launches.shell.conditions import any_holds, decide_brackets, matches, negated
from snugllm.compat.launches.shell.expansion import Expander
from snugllm.compat.launches.shell.state import ARGUMENTS, State
from snugllm.compat.launches.shell.syntax import adjacent, line_of, parse, require_parsed, source
from snugllm.compat.launches.words import Word, guarded, resolved, unresolved

_SETS_UP_A_SHELL = re.compile(r"activate|conda\.sh|\.?(bashrc|zshrc|profile|bash_profile)")  # so it is not read


@dataclass(frozen=True)
class Command:
    words: list[str]  # with their marks, as are the variables
    variables: Mapping[str, str]  # that the script puts in its environment
    folder: str
    line: int
    is_captured: bool = False  # in $(...)


class Script:
    def __init__(self, environment: Mapping[str, str], reading: Reading, *, obeys_exit: bool) -> None:
        self._state = State(environment)
        self._reading = reading
        self._obeys_exit = obeys_exit
        self._expander = Expander(self._state, reading, self._output_of)
        self._assignments = Assignments(self._state, self._expander, reading)
        self._commands: list[Command] = []
        self._functions: dict[str, Node] = {}
        self._jumps: dict[str, list[State]] = defaultdict(list)  # by `return`, `break` and `continue`
        self._printed: list[str] | None = None  # within $(...)

    def commands(self, text: str, arguments: Sequence[str] = ()) -> list[Command]:
        """Return the commands that the text would run. The first of the arguments is its own name."""
        self._state.variables |= {"0": tuple(arguments[:1]), "BASH_SOURCE": tuple(arguments[:1])}
        self._state.variables[ARGUMENTS] = tuple(arguments[1:])
        self._follow_text(text)
        return _rejoined(self._commands)

    def _follow_text(self, text: str) -> None:
        self._reading.spend(characters=len(text))
        self._follow(parse(text))

    def _follow_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.is_named:
                self._follow(node)

    def _follow(self, node: Node) -> None:
        state = self._state
        if not state.is_reached or node.type == "comment":
            return
        if node.type != "test_command":
            require_parsed(node)
        with self._reading.nested():
            match node.type:
                case "command":
                    self._command(node)
                case "variable_assignment":
                    state.status = None if "$(" in source(node) else True
                    self._assignments.assign(node)
                case "declaration_command":
                    self._assignments.declare(node)
                case "unset_command":
                    for name in node.named_children:
                        if name.type == "variable_name":
                            state.variables.pop(source(name), None)
                case "function_definition":
                    self._functions[source(node.named_children[0])] = node.children_by_field_name("body")[0]
                case "test_command":
                    state.status = decide_brackets(node, self._expander, state)
                case "compound_statement" if node.children[0].type == "((":
                    self._assignments.calculate(node)
                case "negated_command":
                    self._follow_all(node.children)
                    state.status = negated(state.status)
                case "list":
                    self._list(node)
                case "if_statement":
                    self._if([node, *(each for each in node.children if each.type.endswith("_clause"))])
                case "case_statement":
                    items = [each for each in node.children if each.type == "case_item"]
                    self._case(self._expander.text(node.children_by_field_name("value")), items)
                case "for_statement" | "c_style_for_statement" | "while_statement":
                    with self._landing("break", node):
                        (self._while if node.type == "while_statement" else self._for)(node)
                case "redirected_statement":
                    self._redirected(node)
                case "subshell":
                    with self._subshell():
                        self._follow_all(node.children)
                case "pipeline":
                    self._pipeline(node)
                case _:
                    self._follow_all(node.children)

    # Branches and loops

    def _branch(self, node: Node, taken: bool | None, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        if taken is not None:
            (then if taken else otherwise)()
            return
        printed = len(self._printed or ())
        before = self._state.fork(self._reading)
        then()
        after = self._state.fork(self._reading)
        self._state.become([before], line=line_of(node))
        otherwise()
        self._state.become([after, self._state], line=line_of(node))
        if self._printed and len(self._printed) > printed:
            self._print(None, node)

    def _list(self, node: Node) -> None:
        """Follow `a && b || c`."""
        links = []
        while node.type == "list":
            require_parsed(node)
            links.append((node.children[1].type == "&&", node.children[-1]))
            node = node.children[0]
        self._follow(node)
        for needs_success, right in reversed(links):
            taken = self._state.status if needs_success else negated(self._state.status)
            skip = partial(setattr, self._state, "status", not needs_success)
            self._branch(right, taken, partial(self._follow, right), skip)

    def _if(self, clauses: list[Node]) -> None:
        if not clauses:
            self._state.status = True
            return
        parts = [each for each in clauses[0].children if not each.type.endswith("_clause")]
        if clauses[0].type == "else_clause":
            self._follow_all(parts)
            return
        require_parsed(clauses[0])
        then = [each.type for each in parts].index("then")
        self._follow_all(parts[:then])
        with self._reading.nested():
            body = partial(self._follow_all, parts[then:])
            self._branch(clauses[0], self._state.status, body, partial(self._if, clauses[1:]))

    def _case(self, value: str, items: list[Node]) -> None:
        for at, item in enumerate(items):
            require_parsed(item)
            patterns = item.children_by_field_name("value")
            taken = any_holds(matches(value, self._expander.pattern(each)) for each in adjacent(patterns))
            if [source(each) for each in patterns] == ["*"]:
                taken = True
            if taken is not False:
                body = partial(self._follow_all, item.named_children[len(patterns) :])
                with self._reading.nested():
                    self._branch(item, taken, body, partial(self._case, value, items[at + 1 :]))
                return

    def _for(self, node: Node) -> None:
        if node.type == "c_style_for_statement":
            self._some_rounds(node)
            return
        has_list = any(each.type == "in" for each in node.children)
        listed = self._expander.words(node.children_by_field_name("value"))
        for item in listed if has_list else self._state.variables[ARGUMENTS]:
            self._state.variables[source(node.named_children[0])] = (item,)
            if resolved(item) is None:
                self._some_rounds(node)
            elif not Word(item).is_unset:
                self._round(node)

    def _while(self, node: Node) -> None:
        """A loop goes round for as long as it uses up the script's arguments. Any other is followed once."""
        while self._state.is_reached:
            arguments = len(self._state.variables[ARGUMENTS])
            self._follow_all(node.children_by_field_name("condition"))
            goes_on = self._state.status if node.children[0].type == "while" else negated(self._state.status)
            if goes_on is False:
                return
            if not (goes_on and arguments):
                self._some_rounds(node)
                return
            self._round(node)
            if len(self._state.variables[ARGUMENTS]) >= arguments:
                return

    def _some_rounds(self, loop: Node) -> None:
        self._branch(loop, None, partial(self._round, loop), lambda: None)

    def _round(self, loop: Node) -> None:
        with self._landing("continue", loop):
            self._follow_all(loop.children_by_field_name("body"))

    @contextmanager
    def _landing(self, jump: str, node: Node) -> Iterator[None]:
        """The paths that leave the block by this jump go on after it."""
        outer = self._jumps.pop(jump, [])
        yield
        if self._jumps[jump]:
            self._state.become([self._state, *self._jumps[jump]], line=line_of(node))
        self._jumps[jump] = outer

    # Subshells and their output

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        before = self._state.fork(self._reading)
        yield
        before.status = self._state.status if self._state.is_reached else None
        self._state.become([before], line=0)

    def _output_of(self, node: Node) -> str:
        outer = self._printed
        printed: list[str] = []
        self._printed = printed
        if node.has_error or any(each.type == "file_redirect" for each in node.children):
            self._print(None, node)
        else:
            with self._subshell():
                self._follow_all(node.children)
        self._printed = outer
        text = "\n".join(printed)
        return text if resolved(text) is not None or len(printed) == 1 else _output_gap(node)

    def _print(self, text: str | None, node: Node) -> None:
        if self._printed is not None:
            self._printed.append(_output_gap(node) if text is None else text)

    def _pipeline(self, node: Node) -> None:
        first, *others = node.named_children
        self._follow(first)
        for other in others:
            with self._subshell():
                self._state.is_reached = True
                self._follow(other)
        self._state.status = None
        self._print(None, node)

    def _redirected(self, node: Node) -> None:
        printed = len(self._printed or ())
        self._follow_all(node.children_by_field_name("body"))
        for redirection in node.children_by_field_name("redirect"):
            if self._printed and re.match(r"[1&]?>", source(redirection)):
                del self._printed[printed:]
            later_words = adjacent(redirection.children_by_field_name("destination"))[1:]
            self._record(self._expander.words(each for word in later_words for each in word), redirection)

    # Commands

    def _command(self, node: Node) -> None:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        words = self._expander.words(parts)
        fed = [self._expander.text(each.named_children) for each in node.children if each.type == "herestring_redirect"]
        with self._assignments.for_one_command([each for each in node.children if each.type == "variable_assignment"]):
            while words and Word(words[0]).is_unset and not any(word.startswith("-") for word in words[1:2]):
                words.pop(0)  # as in `$SUDO docker run`
            if not builtins.apply(words, self._state, line=line_of(node), fed=fed[0] if fed else None):
                self._call(words, node)

    def _call(self, words: list[str], node: Node) -> None:
        state = self._state
        match words:
            case [name, *arguments] if name in self._functions:
                with self._assignments.for_one_call(arguments), self._landing("return", node):
                    self._follow(self._functions[name])
            case ["return" | "break" | "continue" as jump, *status]:
                if status and jump == "return":
                    state.status = None if Word(status[0]).gap else status[0] == "0"
                self._jumps[jump].append(self._state.fork(self._reading))
                state.is_reached = False
            case ["exit", *_]:
                state.is_reached = not self._obeys_exit
            case ["eval", *rest]:
                self._follow_text(" ".join(rest))
            case ["source" | ".", file, *_]:
                self._source(file, node)
            case _:
                printed = builtins.output(words, state)
                self._print(printed, node)
                self._record(words, node)
                state.status = None if printed is None else True
                if words[:1] == ["exec"] and words[1:]:
                    state.is_reached = not self._obeys_exit

    def _source(self, file: str, node: Node) -> None:
        path = self._state.path(file)
        self._state.status = True
        if _SETS_UP_A_SHELL.fullmatch(PurePosixPath(file).name):
            return
        called = f"what line {line_of(node)} sources"
        if path is None:
            self._reading.warnings.append(f"Snug cannot read {called}, since it cannot resolve {Word(file).gap}.")
            return
        outer = self._state.variables.get("BASH_SOURCE")
        self._state.variables["BASH_SOURCE"] = (str(path),)
        with self._landing("return", node):
            self._follow_text(self._reading.companion(path, called=called))
        self._state.restore({"BASH_SOURCE": outer})

    def _record(self, words: list[str], node: Node) -> None:
        if not words:
            return
        state = self._state
        self._reading.spend(characters=len(state.exported))
        variables = {name: state.text(name) for name in state.exported if name in state.variables}
        variables = {name: guarded(name, value) for name, value in variables.items()}
        self._commands.append(Command(words, variables, state.text("PWD"), line_of(node), self._printed is not None))


def _output_gap(node: Node) -> str:
    return unresolved(f"the output of the command at line {line_of(node)}")


def _rejoined(commands: list[Command]) -> list[Command]:
    """Join a line that starts with a flag to the one before. It has lost a backslash, or follows a comment."""
    joined: list[Command] = []
    captured = [command for command in commands if command.is_captured]
    for command in commands:
        if command.is_captured:
            continue
        if joined and command.words[0].startswith("-"):
            joined[-1].words.extend(command.words)
        else:
            joined.append(replace(command, words=list(command.words)))
    return joined + captured
