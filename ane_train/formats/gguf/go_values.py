"""Go templates that write a value as a chat template's filters do. Ollama's own JSON has other spaces.

Here a template is a list of actions without their braces.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace

from ane_train.formats.gguf.chat_format import ChatFormat, Spelling

Lines = list[str]

_DEEPEST = 8  # Indented JSON needs a template for each depth. Deeper values are indented no further.
_STARTS_WITH_SPACE = "if and . (le (index . 0) 32)"
_TEXT_EDITS = {
    "trim": [_STARTS_WITH_SPACE, 'template "trim" (slice . 1)', "else", 'template "trim_end" .', "end"],
    "trim_start": [_STARTS_WITH_SPACE, 'template "trim_start" (slice . 1)', "else", ".", "end"],
    "trim_end": [
        "if and . (le (index . (len (slice . 1))) 32)",
        'template "trim_end" (slice . 0 (len (slice . 1)))',
        *("else", ".", "end"),
    ],
    "escape": ['$quoted := printf "%q" .', "slice $quoted 1 (len (slice $quoted 1))"],
    "escape_single": [
        *("range $at := len .", "$byte := index $ $at", '$character := printf "%.1s" (slice $ $at)'),
        *("if eq $byte 39", '"\\\\\'"', "else if or (eq $byte 92) (eq $byte 10) (eq $byte 13)"),
        'template "escape" $character',
        "else if or (lt $byte 128) (ge $byte 192)",  # Other bytes continue a character.
        *("$character", "end", "end"),
    ],
    # Python takes double quotes only for a text that has a single one (39) and no double one (34).
    "repr": [
        *("$single := false", "$double := false", "range $at := len ."),
        *("$single = or $single (eq (index $ $at) 39)", "$double = or $double (eq (index $ $at) 34)", "end"),
        *("if and $single (not $double)", 'printf "%q" .'),
        *("else", '"\'"', 'template "escape_single" .', '"\'"', "end"),
    ],
}
# Ollama's types for a tool. Each has the keys of its fields in the order in which schemas usually have them.
_STRUCTS = {
    "template.templateTool": {"type": ".Type", "function": ".Function"},
    "template.templateToolFunction": {
        "name": ".Name",
        "description": ".Description",
        "parameters": ".Parameters",
    },
    "api.ToolProperty": {
        "anyOf": ".AnyOf",
        "type": ".Type",
        "items": ".Items",
        "description": ".Description",
        "enum": ".Enum",
        "properties": ".Properties",
    },
}


def literal(text: str) -> str:
    """Gives a Go string in which no brace, quote or space means anything, and that a Modelfile can hold."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)


def in_order(entries: str, firsts: str, body: Lines) -> Lines:
    """Runs `body` for each `$key` and `$value` of a map: those that the list `firsts` names, then the rest.

    Ollama forgets the order of a tool's parameters, and the required ones usually come first.
    """
    named = [f"range $wanted := {firsts}", f"range $key, $value := {entries}", "if eq $key $wanted"]
    others = [f"range $key, $value := {entries}", "$is_named := false", f"range $wanted := {firsts}"]
    others += ["$is_named = or $is_named (eq $key $wanted)", "end", "if not $is_named"]
    return [*named, *body, "end", "end", "end", *others, *body, "end", "end"]


def definitions(format: ChatFormat, body: Lines) -> Lines:
    """Defines the templates that `body` calls, and those that they call."""
    known = dict(_TEXT_EDITS)
    if tools := format.tools:
        dot = ".Function" if format.has_bare_functions else "."
        known["tool"] = [f'template "schema {tools.depth}" {dot}']
        for depth in range(_DEEPEST + 1):
            known[f"schema {depth}"] = _Notation("schema", tools, depth).schema(format.has_raw_descriptions)
        known["list 0"] = _Notation("list", format.lists, 0).value()
        known["object 0"] = _Notation("object", format.objects, 0).value()
        words = _words(format.lists.is_python or format.has_python_words)
        others = [
            'else if eq (printf "%.3s" $type) "map"',
            'template "object 0" .',
            "else",
            'template "list 0" .',
        ]
        known["argument"] = [*words, *others, "end"]
    lines, waiting = [], _called(body)
    for name in waiting:
        lines += [f'define "{name}"', *known[name], "end"]
        waiting += [each for each in _called(known[name]) if each not in waiting]
    return lines


def _called(lines: Lines) -> list[str]:
    found = (re.match(r'template "([^"]+)"', line) for line in lines)
    return list(dict.fromkeys(each[1] for each in found if each))


def _words(is_python: bool) -> Lines:
    """Opens an `if` on the dot's type, with the branches for null and the truth values."""
    none, true, false = ("None", "True", "False") if is_python else ("null", "true", "false")
    truth = ["if .", f'"{true}"', "else", f'"{false}"', "end"]
    return ['$type := printf "%T" .', 'if eq $type "<nil>"', f'"{none}"', 'else if eq $type "bool"', *truth]


@dataclass(frozen=True)
class _Notation:
    """Makes the template called `name` for one depth. It writes the dot, whatever its Go type is."""

    name: str
    spelling: Spelling
    depth: int

    def value(self) -> Lines:
        entries = self._enclosed("{}", ["range $key, $value := .", *self._entry(), "end"])
        return [*self._up_to_maps(), *entries, "else", "json .", "end"]

    def schema(self, has_raw_descriptions: bool) -> Lines:
        untyped = ["range $key, $value := .", 'if ne $key "type"', *self._entry(), "end", "end"]
        lines = [
            *self._up_to_maps(),
            *self._enclosed("{}", [*self._field("type", 'index . "type"'), *untyped]),
        ]
        lines += ['else if eq $type "*api.ToolPropertiesMap"']
        lines += self._enclosed("{}", ["range $key, $value := .All", *self._entry(), "end"])
        for kind, fields in _STRUCTS.items():
            items = [line for key, name in fields.items() for line in self._field(key, name)]
            if has_raw_descriptions and "name" in fields:
                raw = self._item('"description"', ['printf "%c%s%c" 34 .Description 34'])
                items = [*self._field("name", ".Name"), *raw, *self._field("parameters", ".Parameters")]
            lines += [f'else if eq $type "{kind}"', *self._enclosed("{}", items)]
        inner = self._deeper()
        properties = inner._enclosed("{}", in_order("$.Properties", "$.Required", inner._entry()))
        items = [*self._field("type", ".Type"), *self._item('"properties"', ["if true", *properties, "end"])]
        items += [*self._field("required", ".Required"), *self._field("$defs", ".Defs")]
        lines += ['else if eq $type "template.templateToolFunctionParameters"', *self._enclosed("{}", items)]
        return [*lines, "else", "json .", "end"]

    def _up_to_maps(self) -> Lines:
        """Opens an `if` with the branches for words, texts and lists, and begins the one for maps."""
        return [
            *_words(self.spelling.is_python),
            *('else if eq $type "string"', self._quoted(".")),
            *('else if and (eq $type "api.PropertyType") (eq (len .) 1)', self._quoted("(index . 0)")),
            'else if or (eq (printf "%.2s" $type) "[]") (eq $type "api.PropertyType")',
            *self._enclosed("[]", ["range .", *self._item("", [self._inner(".")]), "end"]),
            'else if eq (printf "%.3s" $type) "map"',
        ]

    def _deeper(self) -> _Notation:
        return replace(self, depth=min(self.depth + 1, _DEEPEST)) if self.spelling.indent else self

    def _inner(self, value: str) -> str:
        return f'template "{self.name} {self._deeper().depth}" {value}'

    def _quoted(self, text: str) -> str:
        return f'template "repr" {text}' if self.spelling.is_python else f'printf "%q" {text}'

    def _line_break(self, depth: int) -> str:
        return "\n" + " " * self.spelling.indent * depth if self.spelling.indent else ""

    @property
    def _comma(self) -> str:
        is_spaced = not (self.spelling.indent or self.spelling.is_compact)
        return literal(", " if is_spaced else f",{self._line_break(self.depth + 1)}")

    def _item(self, key: str, value: Lines) -> Lines:
        label = [self._quoted(key), literal(":" if self.spelling.is_compact else ": ")] if key else []
        return ["$comma", f"$comma = {self._comma}", *label, *value]

    def _entry(self) -> Lines:
        return self._item("$key", [self._inner("$value")])

    def _field(self, key: str, value: str) -> Lines:
        return [f"with {value}", *self._item(f'"{key}"', [self._inner(".")]), "end"]

    def _enclosed(self, brackets: str, items: Lines) -> Lines:
        lines = [f'"{brackets[0]}"', f"$comma := {literal(self._line_break(self.depth + 1))}", *items]
        if self.spelling.indent:
            lines += [f"if eq $comma {self._comma}", literal(self._line_break(self.depth)), "end"]
        return [*lines, f'"{brackets[1]}"']
