"""Sets the proxy up, serves until it is stopped, and gives the results of its recording."""

import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvicorn

from rig.core.clock import now_s
from rig.core.errors import BadInput, RigError
from rig.core.files import validate
from rig.core.grammar import counted
from rig.core.ids import digest, new_id
from rig.core.terminal import say
from rig.measure.meters.energy import EnergyWindow, sampling
from rig.measure.meters.placement import Placement
from rig.policies.spec import Policy, load_policy
from rig.proxy.editor import Editor
from rig.proxy.recorder import Prompt, Recorder
from rig.proxy.server import Proxy
from rig.proxy.services import Memo
from rig.proxy.upstream import INTERVAL_S, Power
from rig.record.folder import RunFolder
from rig.record.prices import Prices, load_prices
from rig.record.reader import read_manifest
from rig.record.schema import (
    MANIFEST,
    PROXY_FORMAT,
    VERSION,
    ArmEntry,
    Block,
    Manifest,
    Remembered,
    Start,
)
from rig.report.for_programs import Results, load
from rig.settings.policy_text import expand
from rig.settings.study import EngineSettings, Study
from rig.wire import CHAT
from rig.wire.base import Parsed

IDLE_S = 3
GRACE_S = 3
PATIENCE_S = 30  # of a request, while the policy is run on its earlier turns
NO_MODEL_YET = "no call yet"
ENERGY = (
    "Energy is that of the named cards while a call was open, shared equally among the calls open "
    f"at once. Idle power was read for {IDLE_S} s as the proxy started. Any other use of the "
    "server, then or later, is in these figures."
)


def proxy(
    upstream: str,
    policy_text: str | None,
    folder: Path,
    text: bool,
    *,
    port: int,
    gpu: Sequence[str],
    prices: str | None,
    expiry: float | None,
) -> Results:
    url = str(validate(EngineSettings, {"url": upstream}, "--upstream").url)
    table = load_prices(prices) if prices else None
    if expand(name := policy_text or "eager")[1:]:
        raise BadInput(f"a proxy applies one policy, and '{name}' is a sweep.")
    policy = load_policy(name, table.ratio if table else None, expiry)
    _try_out(policy)
    cards, why_none = Placement(gpu).cards(None, set()) if gpu else ([], "no --gpu was named")
    with _listen(port) as listener, RunFolder(folder) as store:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        if url.replace("localhost", "127.0.0.1") == address:
            raise BadInput("--upstream is the proxy's own address. Give it another --port.")
        identity = policy.fingerprint
        if policy.goes_by_prices and (table or expiry):
            identity = digest([identity, table and table.ratio, expiry])
        arm = ArmEntry(
            name=name,
            policy=name,
            settings=policy.settings,
            fingerprint=identity,
            edits=name != "eager",
        )
        manifest = _manifest(folder, arm, url, text)
        manifest.prices = table.model_dump() if table else manifest.prices
        conditions = {"engine": "a server behind rig proxy", "gpus": [c.describe() for c in cards]}
        notes = [ENERGY if cards else f"Energy is unknown: {why_none}."]
        start = Start(start=new_id(), start_s=now_s(), conditions=conditions, notes=notes)
        store.save(MANIFEST, manifest.model_dump_json(indent=2))
        store.save_sources(arm, [link.files for link in policy.links])
        store.record_start(start)
        with EnergyWindow(cards, INTERVAL_S, lambda _: None) as idle:
            time.sleep(IDLE_S * bool(cards))
        block = Block(
            block=new_id(),
            start=start.start,
            arm=name,
            start_s=start.start_s,
            ready_s=now_s(),
            repeat=1,
            shard=1,
            reset=False,
            idle_w=idle.energy.mean_w,
        )
        store.commit(block)
        recorder = Recorder(store, block, text, expiry)
        editor = _editor(policy, store, recorder, text, table) if arm.edits else None
        power = Power(recorder.keep)
        with sampling(cards, INTERVAL_S, power.take):
            say(f"Listening on {address}, and recording in {folder}. Stop with Ctrl-C.")
            _serve(Proxy(url, editor, recorder, power), listener)
    results = load(folder)
    if recorder.lost:
        raise RigError(f"{counted(recorder.lost, 'lines')} of the record could not be written.")
    return results


def _try_out(policy: Policy) -> None:
    """A built-in policy that cannot work in a proxy says so at once."""
    prompt = Prompt.of(Parsed(CHAT, {"messages": [{"role": "user", "content": "Go on."}]}))
    if policy.built_in:
        Editor(policy).edit(prompt.parsed, prompt.prefixes)


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=1024)
    except OSError as error:
        raise BadInput(f"cannot listen on port {port}: {error}. Choose another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _manifest(folder: Path, arm: ArmEntry, url: str, text: bool) -> Manifest:
    """The folder's own, if it goes on with a recording of the same kind."""
    kind = {"upstream": digest(url), "text": text}
    if not (folder / MANIFEST).exists():
        study = Study(model=NO_MODEL_YET).model_dump(mode="json")
        return Manifest(
            format=PROXY_FORMAT,
            version=VERSION,
            name="proxy",
            source="measured",
            study=study | {"arms": [{"name": arm.name, "policy": arm.policy}]},
            fingerprint=digest(kind),
            fingerprinted=kind,
            arms=[arm],
            tasks=[],
        )
    stored = read_manifest(folder)
    if (
        stored.fingerprinted != kind
        or stored.arms[0].name != arm.name
        or stored.arms[0].fingerprint != arm.fingerprint
    ):
        raise BadInput(
            f"{folder} holds a run, or a recording with another server, policy or --no-text. "
            "Choose another folder with --out."
        )
    return stored.model_copy(update={"format": PROXY_FORMAT, "arms": [arm]})


def _editor(
    policy: Policy, store: RunFolder, recorder: Recorder, text: bool, prices: Prices | None
) -> Editor:
    def keep(key: str, value: Any) -> None:
        if text or not isinstance(value, str):
            recorder.keep(Remembered(key=key, value=value))

    memo = Memo(((line.key, line.value) for line in store.read(Remembered)), keep)
    files = store.folder.resolve() / "files" if text else None
    return Editor(policy, memo, files, PATIENCE_S, prices)


def _serve(application: Proxy, listener: socket.socket) -> None:
    config = uvicorn.Config(
        application,
        lifespan="off",
        ws="none",
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=600,
        timeout_graceful_shutdown=GRACE_S,
    )
    with suppress(KeyboardInterrupt):  # uvicorn raises it again once it has shut down
        uvicorn.Server(config).run([listener])
