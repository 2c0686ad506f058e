"""Which files an action read or wrote, whichever agent's tool it used."""

import re
import shlex
from collections.abc import Mapping
from itertools import pairwise
from posixpath import join, normpath
from typing import Any

Pipeline = list[list[str]]
WHOLE = "all"
QUOTED = r"'[^']*'|\"[^\"]*\""
PATH_KEYS = ("file_path", "filePath", "absolute_path", "path", "notebook_path", "target_file")
PART_KEYS = ("offset", "limit", "view_range", "start_line", "end_line", "start", "end", "pages")
# A tool's name, in lower case and without underscores. An editor's is its `command` argument.
READS = {"read", "readfile", "readtextfile", "readmanyfiles", "view", "viewfile", "open"}
WRITES = {"edit", "multiedit", "notebookedit", "editfile", "write", "writefile", "writetofile"}
WRITES |= {"replace", "replaceinfile", "applydiff", "strreplace", "create", "insert", "undoedit"}
PATCHED = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)$", re.MULTILINE)
EDITOR_COMMAND = re.compile(r"(?:str_replace_editor (\w+)|(open|create)) +(\S+)(.*)")


def pipelines(command: str) -> list[Pipeline]:
    """Each pipeline's commands, as words. What follows a here-document is left out."""
    command = re.sub(r"2>\s*(&1|/dev/null)|\\\n", " ", command).partition("<<")[0]
    lexer = shlex.shlex(command.replace("\n", "\n;"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    found: list[Pipeline] = [[[]]]
    try:
        for word in lexer:
            if word == "|":
                found[-1].append([])
            elif word and not word.strip(";&|()"):
                found.append([[]])
            else:
                found[-1][-1].append(word)
    except ValueError:  # an unclosed quote
        return []
    return found


def prints(words: list[str]) -> bool:
    if not words or ">" in words or ">>" in words:
        return False
    if words[0] == "sed":
        return any(re.fullmatch(r"-[Eer]*n[Eer]*", word) for word in words) and "-i" not in words
    return words[0] in ("cat", "head", "tail", "nl")


def files_of_command(command: str) -> tuple[dict[str, str], set[str]]:
    """The files that it printed, each with a text that names the part, and those that it wrote."""
    read: dict[str, str] = {}
    written: set[str] = set()
    folder, only_reads = "", True
    redirects = ">" in re.sub(QUOTED, "", command.partition("<<")[0])
    for stages in filter(all, pipelines(command)):
        first, last = stages[0], stages[-1]
        if first[0] == "cd" and first[1:]:
            folder = join(folder, first[1])
        elif all(map(prints, stages)):
            paths, whole = _paths(first), first[0] in ("cat", "nl") and not stages[1:]
            part = WHOLE if whole else str([w for stage in stages for w in stage if w not in paths])
            read |= {plain_path(path, folder): part for path in paths}
        else:
            only_reads &= first[0] == "echo"
            in_place = last[0] == "sed" and any(re.match("-[Er]*i|--in-place", w) for w in last)
            paths = _paths(last) if in_place or last[0] in ("tee", "rm", "mv") else []
            paths += _paths(last)[-1:] if last[0] == "cp" else []
            paths += [after for word, after in pairwise(last) if redirects and word in (">", ">>")]
            written |= {plain_path(path, folder) for path in paths}
    # A file behind a here-document, in a patch, or opened for writing by a script.
    others = r"""<<\s*\S+ *>>? *(\S+)|^\+\+\+ b/(\S+)|open\(['"]([^'"]+)['"], *['"][wa]"""
    for groups in re.findall(others, command, re.MULTILINE):
        written.add(plain_path("".join(groups), folder))
    # Output that also holds a test's result, say, is more than a read.
    return read if only_reads else {}, written


def plain_path(name: str, folder: str = "") -> str:
    """An agent names a file now from the repository's root, and now by its whole path."""
    return normpath(join(folder, name)).removeprefix("/testbed/")


def _paths(words: list[str]) -> list[str]:
    names = [word for word in words[1:] if not word.startswith(("-", "+")) and not word.isdigit()]
    return names[1:] if words[0] == "sed" else names  # sed's first is its script


def files_touched(
    tool: str, arguments: Mapping[str, Any], command: str
) -> tuple[dict[str, str], set[str]]:
    """The files that it printed, each with a text that names the part, and those that it wrote."""
    texts = [value for value in (*arguments.values(), command) if isinstance(value, str)]
    patched = {plain_path(path.strip()) for text in texts for path in PATCHED.findall(text)}
    paths = [arguments[key] for key in PATH_KEYS if isinstance(arguments.get(key), str)][:1]
    part = str(
        {key: arguments[key] for key in PART_KEYS if arguments.get(key) is not None} or WHOLE
    )
    verb = str(arguments.get("command", tool)) if paths else tool
    if not paths and (typed := EDITOR_COMMAND.match(command)):  # SWE-agent's, typed in a shell
        verb, paths, part = typed[1] or typed[2], [typed[3].strip("'\"")], typed[4] or WHOLE
    if isinstance(arguments.get("paths"), list):
        paths = list(map(str, arguments["paths"]))
    verb = verb.rpartition("__")[2].replace("_", "").lower()
    if paths and verb in READS:
        return {plain_path(path): part for path in paths}, patched
    if paths:
        return {}, patched | {plain_path(path) for path in paths if verb in WRITES}
    read, written = files_of_command(command)
    return read, written | patched
