"""Where OpenCode keeps sessions: a SQLite database, the older storage folder, and exports."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rig.core.errors import BadInput
from rig.logs.builder import SubAgent, time_of
from rig.logs.formats import Lines, Stored
from rig.logs.formats.opencode.second import as_before
from rig.logs.formats.opencode.session import read_session
from rig.logs.trace import Trace
from rig.logs.values import read_values
from rig.wire.parts import Json

NOTICES = ("idle", "agent-switched", "model-switched")  # OpenCode 2 does not send them


class Kept(NamedTuple):
    """A session, whose messages are fetched only when it is read. Each has `info` and `parts`."""

    info: Json
    messages: Callable[[], list[Json]]


def _traces(sessions: dict[str, Kept]) -> Iterator[Trace]:
    children: dict[str | None, list[Kept]] = defaultdict(list)
    for session in sessions.values():
        parent = session.info.get("parentID")
        children[parent if parent in sessions else None].append(session)

    def read(session: Kept) -> list[Trace]:
        sub_agents = {
            child.info["id"]: SubAgent(
                time_of(child.info.get("time", {}).get("created")), read(child)
            )
            for child in children[session.info["id"]]
        }
        return read_session(session.info, session.messages(), sub_agents)

    for session in children[None]:
        yield from read(session)


def _is_export(value: object) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("info"), dict):
        return False
    messages = value.get("messages")
    return isinstance(messages, list) and any("parts" in m and "info" in m for m in messages[:1])


class Exports:
    def __init__(self) -> None:
        self._sessions: dict[str, Kept] = {}

    def feed(self, line: Json) -> None:
        if str(line["info"].get("title")).startswith("[redacted:"):
            raise ValueError("its text is redacted. Export the session without --sanitize")
        self._sessions[line["info"]["id"]] = Kept(line["info"], partial(list, line["messages"]))

    def traces(self) -> Iterator[Trace]:
        return _traces(self._sessions)


def _is_storage(folder: Path) -> bool:
    return all((folder / name).is_dir() for name in ("session", "message", "part"))


def _in_storage(folder: Path) -> dict[str, Kept]:
    def objects(path: Path) -> list[Json]:
        return [read_values(file, [])[0][1] for file in sorted(path.glob("[!.]*.json"))]

    def messages(session_id: str) -> list[Json]:
        infos = objects(folder / "message" / session_id)
        return [{"info": info, "parts": objects(folder / "part" / info["id"])} for info in infos]

    found = {
        i["id"]: i for project in sorted((folder / "session").iterdir()) for i in objects(project)
    }
    without_their_file = {
        path.name: {"id": path.name} for path in sorted(folder.glob("message/*/"))
    }
    return {
        name: Kept(info, partial(messages, name))
        for name, info in (without_their_file | found).items()
    }


def _is_database(file: Path) -> bool:
    return file.suffix == ".db" and "opencode" in file.name and file.is_file()


def _read_database(file: Path, older: dict[str, Kept] | None = None) -> Iterator[Trace]:
    # Even a read-only connection makes files for the write-ahead log, unless it is immutable.
    in_use = file.with_name(f"{file.name}-wal").exists()
    address = f"{file.resolve().as_uri()}?{'mode=ro' if in_use else 'immutable=1'}"
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            database.execute("BEGIN")  # one moment's state, though OpenCode may be writing
            yield from _traces((older or {}) | _in_database(database))
    except sqlite3.Error as error:
        raise BadInput(f"cannot read {file} as OpenCode's database: {error}.") from None


def _in_database(database: sqlite3.Connection) -> dict[str, Kept]:
    def messages(session_id: str) -> list[Json]:
        parts = defaultdict(list)
        query = "SELECT message_id, data FROM part WHERE session_id = ? ORDER BY id"
        for message_id, data in database.execute(query, [session_id]):
            parts[message_id].append(json.loads(data))
        query = "SELECT id, data FROM message WHERE session_id = ?"
        return [
            {"info": json.loads(data) | {"id": message_id}, "parts": parts[message_id]}
            for message_id, data in database.execute(query, [session_id])
        ]

    def messages_v2(session_id: str) -> list[Json]:
        query = "SELECT id, type, seq, data FROM session_message WHERE session_id = ?"
        rows = database.execute(query, [session_id])
        messages = (dict(row) | json.loads(row["data"]) for row in rows)
        return [as_before(message) for message in messages if message["type"] not in NOTICES]

    database.row_factory = sqlite3.Row
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    if "session_v2" not in tables:
        return _sessions(database, "session", messages)
    sessions = _sessions(database, "session_v2", messages_v2)
    if "session" in tables:
        # OpenCode 2 copies the sessions once, and either release may go on with its own copy.
        last = "SELECT session_id, max(time_created) FROM {} GROUP BY session_id"
        old = dict(database.execute(last.format("message")))
        new = dict(database.execute(last.format("session_message WHERE type = 'assistant'")))
        for name, session in _sessions(database, "session", messages).items():
            if new.get(name, 0) <= old.get(name, 0):
                sessions[name] = session
    return sessions


def _sessions(
    database: sqlite3.Connection, table: str, messages: Callable[[str], list[Json]]
) -> dict[str, Kept]:
    sessions = {}
    for row in map(dict, database.execute(f"SELECT * FROM {table} ORDER BY time_created")):
        info = row | {"parentID": row["parent_id"], "time": {"created": row["time_created"]}}
        info["revert"] = json.loads(row.get("revert") or "null")
        sessions[row["id"]] = Kept(info, partial(messages, row["id"]))
    return sessions


def _is_data_folder(folder: Path) -> bool:
    """It also holds the user's keys, and in `storage` what was copied into the database."""
    stores = [_is_database(folder / "opencode.db"), _is_storage(folder / "storage")]
    return all(stores) or (any(stores) and folder.resolve().name == "opencode")


def _read_data_folder(folder: Path) -> Iterator[Trace]:
    older = _in_storage(folder / "storage") if _is_storage(folder / "storage") else {}
    file = folder / "opencode.db"
    return _read_database(file, older) if file.is_file() else _traces(older)


FORMAT = (
    Stored(_is_data_folder, _read_data_folder),
    Stored(_is_database, _read_database),
    Stored(_is_storage, lambda folder: _traces(_in_storage(folder))),
    Lines(lambda values: any(map(_is_export, values)), Exports),
)
