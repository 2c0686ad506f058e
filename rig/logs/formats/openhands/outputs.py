"""A tool's output as OpenHands shows it to a model, which is not as it is stored."""

from rig.wire.parts import Json

MAX_CHARS = 30_000
PLACES = {"working_dir": "Current working directory", "py_interpreter_path": "Python interpreter"}
STILL_RUNNING = -1


def shell_output(printed: str, metadata: Json) -> tuple[str, int | None]:
    """The text and the exit status."""
    lines = [f"{metadata.get('prefix') or ''}{printed}{metadata.get('suffix') or ''}"]
    lines += [f"[{label}: {metadata[key]}]" for key, label in PLACES.items() if metadata.get(key)]
    if (status := metadata.get("exit_code")) in (None, STILL_RUNNING):
        return "\n".join(lines), None
    return "\n".join([*lines, f"[Command finished with exit code {status}]"]), int(status)


def shortened(text: str, max_chars: int) -> str:
    if not 0 < max_chars < len(text):
        return text
    half = max_chars // 2
    return f"{text[:half]}\n[... Observation truncated due to length ...]\n{text[-half:]}"
