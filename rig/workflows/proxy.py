"""`rig proxy`: sets the proxy up, serves until it is stopped, and returns its recording's results.

The upstream is the server that the agent would have called. With several policies, the recording is
a trial: each conversation is assigned one of them at random, and the first is the baseline.

An arm is one of the policies, and "eager" is the policy that edits nothing. A block is the record's
line for one arm during one start of the proxy.
"""

import secrets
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
from rig.core.notes import note
from rig.core.terminal import say
from rig.losses.evidence import CallEvidence
from rig.losses.waiting import Wait
from rig.measure.meters.energy import EnergyWindow, sampling
from rig.measure.meters.nvml import Card
from rig.measure.meters.placement import Placement
from rig.policies.spec import Policy, load_policy
from rig.proxy.editor import Editor
from rig.proxy.recorder import ParsedRequest, Recorder
from rig.proxy.relay import Parts
from rig.proxy.server import Proxy
from rig.proxy.services import Memo
from rig.proxy.trial import Trial
from rig.proxy.upstream import INTERVAL_S, Power, Upstream
from rig.proxy.watch import Watch
from rig.proxy.window import Windows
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
from rig.report.api import Results, load
from rig.report.terminal.local_servers import lost_hit_line
from rig.settings.policy_text import expand
from rig.settings.study import EngineSettings, Study
from rig.wire import CHAT
from rig.wire.base import Parsed

IDLE_S = 3  # The cards' idle power is measured for this long before the proxy serves.
GRACE_S = 3  # Requests in flight get this long to end once the proxy is stopped.
PATIENCE_S = 30  # A request waits this long while the policy is run on its earlier turns.
KEEP_ALIVE_S = 600  # An agent's idle connection stays open for this long.
LISTEN_BACKLOG = 1024  # This many connections may wait to be accepted.
SEED_LIMIT = 2**31
HOW_TO_CONNECT = (
    "Start your agent with ANTHROPIC_BASE_URL={address} or\n"
    "OPENAI_BASE_URL={address}/v1. docs/proxy.md has the setting for each agent."
)
NO_MODEL_YET = "no call yet"


def proxy(
    upstream: str,
    policy_texts: Sequence[str],
    folder: Path,
    text: bool,
    *,
    port: int,
    gpu: Sequence[str],
    prices: str | None,
    expiry: float | None,
    max_context: int | None,
) -> Results:
    """Relay and record an agent's calls until the user stops the proxy, and return the results.

    `text` says whether the conversations are recorded too. `expiry` is the cache's lifetime in
    seconds, and `gpu` names the cards whose energy is metered.

    The record goes to `folder`. A recording there is continued if its server, policies and `text`
    are the same, and any other run there is refused with BadInput. If lines of the record could not
    be written, it raises RigError once the proxy has stopped.
    """
    url = str(validate(EngineSettings, {"url": upstream}, "--upstream").url)
    price_table = load_prices(prices) if prices else None
    policies = _load_policies(policy_texts, price_table, expiry)
    cards, why_no_cards = Placement(gpu).cards(None, set()) if gpu else ([], "no --gpu was named")
    with _listen(port) as listener, RunFolder(folder) as store:
        _, bound_port = listener.getsockname()
        address = f"http://127.0.0.1:{bound_port}"
        if url.replace("localhost", "127.0.0.1") == address:
            raise BadInput("--upstream is the proxy's own address. Give it another --port.")
        arms = [_arm_entry(name, policy, price_table, expiry) for name, policy in policies.items()]
        manifest = _manifest(folder, arms, url, text)
        if price_table:
            manifest.prices = price_table.model_dump()
        start = _new_start(cards, why_no_cards)
        store.save(MANIFEST, manifest.model_dump_json(indent=2))
        for arm in arms:
            store.save_sources(arm, [link.files for link in policies[arm.name].links])
        store.record_start(start)
        block_ids = _open_blocks(store, start, arms, cards)

        recorder = Recorder(store, block_ids, text, expiry, Watch(_tell_of_loss))
        memo = _stored_memo(store, recorder, text)
        files = store.folder.resolve() / "files" if text else None
        editors: dict[str, Editor | None] = dict.fromkeys(policies)
        for arm in arms:
            if arm.edits:
                editors[arm.name] = Editor(policies[arm.name], memo, files, PATIENCE_S, price_table)
        trial = _trial(manifest, policies, memo, price_table)
        power = Power(recorder.keep)
        with sampling(cards, INTERVAL_S, power.take):
            say(f"Listening on {address}, and recording in {folder}. Stop with Ctrl-C.")
            say(HOW_TO_CONNECT.format(address=address))
            windows = Windows(memo, max_context)
            parts = Parts(Upstream(url, power), editors, recorder, windows, trial)
            _serve(Proxy(parts), listener)
    results = load(folder)
    if recorder.lost:
        raise RigError(f"{counted(recorder.lost, 'lines')} of the record could not be written.")
    return results


def _tell_of_loss(evidence: CallEvidence, wait: Wait | None) -> None:
    if line := lost_hit_line(evidence, wait):
        say(line)


def _load_policies(
    policy_texts: Sequence[str], prices: Prices | None, expiry_s: float | None
) -> dict[str, Policy]:
    """Return each arm's policy by its name, and refuse any that the proxy cannot use."""
    names = list(policy_texts) or ["eager"]
    for name in names:
        if len(expand(name)) > 1:
            raise BadInput(f"'{name}' is a sweep. For a trial, give --policy once for each arm.")
    if len(set(names)) < len(names):
        raise BadInput("a trial needs different policies, and one is given twice.")
    price_ratio = prices.ratio if prices else None
    policies = {name: load_policy(name, price_ratio, expiry_s) for name in names}
    for policy in policies.values():
        if policy.built_in:
            _try_out(policy)
    return policies


def _try_out(policy: Policy) -> None:
    """Run a policy on a short request, so that one which cannot work in a proxy says so at once."""
    body = {"messages": [{"role": "user", "content": "Go on."}]}
    request = ParsedRequest.of(Parsed(CHAT, body))
    Editor(policy).edit(request.parsed, request.prefixes)


def _arm_entry(
    name: str, policy: Policy, prices: Prices | None, expiry_s: float | None
) -> ArmEntry:
    """Return the manifest's entry for a policy's arm."""
    fingerprint = policy.fingerprint
    # Under other prices or another lifetime such a policy edits otherwise, and so is another arm.
    if policy.goes_by_prices and (prices or expiry_s):
        price_ratio = prices.ratio if prices else None
        fingerprint = digest([fingerprint, price_ratio, expiry_s])
    # An arm that never edits gets no editor, so its requests are only relayed.
    edits = name != "eager"
    return ArmEntry(
        name=name,
        policy=name,
        settings=policy.settings,
        fingerprint=fingerprint,
        edits=edits,
        versions=policy.versions,
    )


def _new_start(cards: Sequence[Card], why_no_cards: str) -> Start:
    """Return the record's line for this start of the proxy, with a note on its energy figures."""
    conditions = {
        "engine": "a server behind rig proxy",
        "gpus": [card.describe() for card in cards],
    }
    if cards:
        about_energy = note("proxy_energy", idle_s=IDLE_S)
    else:
        about_energy = note("proxy_without_energy", reason=why_no_cards)
    return Start(start=new_id(), start_s=now_s(), conditions=conditions, caveats=[about_energy])


def _open_blocks(
    store: RunFolder, start: Start, arms: list[ArmEntry], cards: Sequence[Card]
) -> dict[str, str]:
    """Measure the idle power, record a block for each arm, and return the blocks' ids by arm."""
    with EnergyWindow(cards, INTERVAL_S, lambda _: None) as idle:
        if cards:
            time.sleep(IDLE_S)
    block_ids = {arm.name: new_id() for arm in arms}
    ready_s = now_s()
    blocks = [
        Block(
            block=block_id,
            start=start.start,
            arm=arm,
            start_s=start.start_s,
            ready_s=ready_s,
            repeat=1,
            shard=1,
            reset=False,
            idle_w=idle.energy.mean_w,
        )
        for arm, block_id in block_ids.items()
    ]
    store.commit(*blocks)
    return block_ids


def _trial(
    manifest: Manifest, policies: dict[str, Policy], memo: Memo, prices: Prices | None
) -> Trial | None:
    """Return the trial that assigns conversations to arms, or None if there is only one arm."""
    if len(policies) == 1:
        return None
    # A shadow runs a policy only to see whether it would edit, so it shares no memo and no files.
    shadows = {
        arm.name: Editor(policies[arm.name], None, None, PATIENCE_S, prices)
        for arm in manifest.arms
        if arm.edits
    }
    return Trial(list(policies), shadows, memo, manifest.study["protocol"]["seed"])


def _listen(port: int) -> socket.socket:
    """Return a socket that listens on the loopback address alone. Port 0 takes a free one."""
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=LISTEN_BACKLOG)
    except OSError as error:
        raise BadInput(f"cannot listen on port {port}: {error}. Choose another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _manifest(folder: Path, arms: list[ArmEntry], url: str, text: bool) -> Manifest:
    """Return a new manifest, or the folder's own if this goes on with the same recording.

    A folder with other settings is refused, since its calls could not be counted with the new ones.
    """
    fingerprinted = {"upstream": digest(url), "text": text}
    if not (folder / MANIFEST).exists():
        return _new_manifest(arms, fingerprinted)
    stored = read_manifest(folder)
    stored_arms = [(arm.name, arm.fingerprint) for arm in stored.arms]
    given_arms = [(arm.name, arm.fingerprint) for arm in arms]
    if stored.fingerprinted != fingerprinted or stored_arms != given_arms:
        raise BadInput(
            f"{folder} holds a run, or a recording with another server, policy or --no-text. "
            "Choose another folder with --out."
        )
    return stored.model_copy(update={"format": PROXY_FORMAT, "arms": arms})


def _new_manifest(arms: list[ArmEntry], fingerprinted: dict[str, Any]) -> Manifest:
    """Return the manifest of a recording that has no call yet."""
    study = Study(model=NO_MODEL_YET).model_dump(mode="json")
    # The seed decides which arm each conversation of a trial is assigned.
    is_trial = len(arms) > 1
    study["protocol"]["seed"] = secrets.randbelow(SEED_LIMIT) if is_trial else 0
    study["arms"] = [{"name": arm.name, "policy": arm.policy} for arm in arms]
    return Manifest(
        format=PROXY_FORMAT,
        version=VERSION,
        name="proxy",
        source="measured",
        study=study,
        fingerprint=digest(fingerprinted),
        fingerprinted=fingerprinted,
        arms=arms,
        tasks=[],
    )


def _stored_memo(store: RunFolder, recorder: Recorder, text: bool) -> Memo:
    """Return a memo that starts with the values in the record, and records its new ones.

    The memo holds what is in no request, such as a policy's summaries, so it outlives a restart.
    """

    def keep(key: str, value: Any) -> None:
        """Record a new value of the memo, unless that could put text in a --no-text recording.

        Any string may quote a conversation, as a summary does. The exceptions are under the keys
        "family" and "brief": they are hashes that tell which conversations belong together, which
        a trial needs to keep each in its arm after a restart.
        """
        may_quote_text = isinstance(value, str) and not key.startswith(("family", "brief"))
        if text or not may_quote_text:
            recorder.keep(Remembered(key=key, value=value))

    known = ((line.key, line.value) for line in store.read(Remembered))
    return Memo(known, keep)


def _serve(application: Proxy, listener: socket.socket) -> None:
    """Serve requests until Ctrl-C or SIGTERM."""
    config = uvicorn.Config(
        application,
        lifespan="off",
        ws="none",
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=GRACE_S,
    )
    with suppress(KeyboardInterrupt):  # uvicorn raises it again once it has shut down.
        uvicorn.Server(config).run([listener])
