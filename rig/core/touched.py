"""Which files an action read or wrote, whichever agent's tool it used."""

import re
from collections.abc import Mapping
from typing import Any

from rig.core.shell import WHOLE, files_of_command, plain_path

PATH_KEYS = ("file_path", "filePath", "absolute_path", "path", "notebook_path", "target_file")
PART_KEYS = ("offset", "limit", "view_range", "start_line", "end_line", "start", "end", "pages")
# A tool's name, in lower case and without underscores. An editor's is its `command` argument.
READS = {"read", "readfile", "readtextfile", "readmanyfiles", "view", "viewfile", "open"}
WRITES = {"edit", "multiedit", "notebookedit", "editfile", "write", "writefile", "writetofile"}
WRITES |= {"replace", "replaceinfile", "applydiff", "strreplace", "create", "insert", "undoedit"}
PATCHED = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)$", re.MULTILINE)
EDITOR_COMMAND = re.compile(r"(?:str_replace_editor (\w+)|(open|create)) +(\S+)(.*)")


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
