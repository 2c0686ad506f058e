"""The rank and the words of each kind of note. A new kind is a row in one of the three tables.

A wording is a format string over the note's facts. `{calls:# calls have}` gives "1 call has" or
"2 calls have", and a list is joined with commas.

A *note* is a kind with its facts, and a *caveat* is a note with its rank and its sentence.
"""

from collections.abc import Iterable
from string import Formatter
from typing import Any

from rig.core.grammar import counted
from rig.core.notes import Note
from rig.results.document import Caveat, Caveats, Rank

# These say why the figures may not mean what they seem.
WARNINGS = {
    "stored_warning": "{text}",
    "failed_check": "{detail}",
    "arms_shared_a_cache": (
        "An earlier release made this run, and the arms of a task shared a cache. The counts are "
        "the server's, but an arm may have hit another's text. Wall time is unknown, since "
        "commands were not timed. Run the study again before you publish it."
    ),
    "mixed_hardware": "The folders were measured on different hardware, which the means mix.",
    "unequal_tasks": (
        "The arms have not all finished the same tasks, so their means are not comparable. "
        "The verdicts use complete pairs only."
    ),
    # Logs and a proxy's recordings.
    "not_read": "Not read in full: {problem}",
    "no_timestamps": (
        "{recordings:# recordings have} no timestamps, so nothing expires in them. "
        "Give a pause with --set protocol.tool_pause_s=SECONDS."
    ),
    "unlike_provider": (
        "The prompt tokens here are {share:.0%} of the provider's, which is more than tokenizers "
        "differ. The log lacks some of what was sent, or the agent sent less than it logged, so "
        "savings in percent are not those that it would see."
    ),
    "other_prompt_lengths": (
        "In {calls:# calls} the engine counted another prompt length than this tokenizer and "
        "template give. The uncached tokens are the engine's, but their split is approximate."
    ),
    "frozen_hits": (
        "In {calls:# calls} the provider's cached count stood still while the prompt grew, so "
        "{tokens:,} tokens were paid for again. They are among the lost hits. To learn why, record "
        "the agent with rig proxy."
    ),
    "calls_not_written": (
        "{count} of {calls:# calls} could not be written to the record, and are in no total."
    ),
    "calls_left_out": "{count} of {calls:# calls} are in no total ({causes}).",
    "no_counts": (
        "The server gave no counts for {count} of {calls:# calls}. A client that streams Chat "
        "Completions must ask for them, with stream_options.include_usage. rig predict can count "
        "a recording's text."
    ),
    "no_cached_count": (
        "The server gave no cached count, or an impossible one, for {count} of {calls:# calls}. "
        "vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report. Ollama "
        "and LM Studio have no such setting."
    ),
    "hits_not_reported": (
        "The logs give 0 cached tokens in all {calls:# calls} of {model}, so its server may not "
        "report hits. They are taken as unknown, and any hits here come from a model of the "
        "cache. vLLM reports them with --enable-prompt-tokens-details, and SGLang with "
        "--enable-cache-report. A recent llama.cpp always does, so its cache may be off. rig proxy "
        "can tell."
    ),
    "input_holds_cached": (
        "In {calls:# calls}, the server's input_tokens already held the cached tokens, as the hits "
        "of the next calls show. They are counted once here."
    ),
    "no_count_means_no_hit": (
        "The server gave no cached count for {calls:# calls}, and never one of 0. So no count is "
        "taken to mean no hit. If that is wrong, the uncached tokens are too many."
    ),
    # Bills.
    "no_bill": "No price is known for {models}, so the whole bill is unknown. Give --prices.",
    "bill_without_models": (
        "No price is known for {models}, so the bill leaves out {calls:# calls}. Give --prices."
    ),
    "bill_without_calls": "The bill leaves out {calls:# calls} whose counts the logs lack.",
    "prices_of_one_model": (
        "The prices are taken as those of {model}. There are none for {others}, so the whole "
        "cost is unknown. A price table takes them under 'models'."
    ),
    # An arm's attempts.
    "never_edited": (
        "{arm} never changed a prompt, since it found nothing to edit, or no edit that would pay. "
        "Try it on longer conversations."
    ),
    "no_tools_to_fold": (
        "{arm} never changed a prompt, since it found no tool to fold. It needs conversations that "
        "have their tools' definitions, as those of rig proxy do."
    ),
    "context_overflows": (
        "{count} of {attempts:# attempts} of {arm} ended at the context limit. They are {fate}. "
        "In the table, ending early makes the arm look cheaper."
    ),
    "policy_crashes": (
        "{count} of {attempts:# attempts} of {arm} ended as its policy crashed, which makes the "
        "arm look cheaper. They are {fate}: {failure}"
    ),
    "time_limit": (
        "{count} of {attempts:# attempts} of {arm} ended at the time limit, agent.max_seconds. "
        "They are {fate}."
    ),
    "call_limit": (
        "{count} of {attempts:# attempts} of {arm} ended at the limit on calls, agent.max_calls, "
        "before the agent had finished. Its quality with more calls is unknown."
    ),
    "format_errors": (
        "{count} of the {calls:# calls} of {arm} were format errors, so its figures say little "
        "about the policy. Check the tool-call parser, the chat template and "
        "agent.max_output_tokens."
    ),
    "tests_broke_off": (
        "For {count} of {attempts:# attempts} of {arm}, the {reason}. They count as not resolved, "
        "but their patches may be right. See test-logs/, tasks.test_timeout_s and "
        "agent.command_memory_gib."
    ),
    "ungraded": "{count} of {attempts:# attempts} of {arm} are not graded yet. Run: rig grade DIR",
    "malformed_answers": (
        "In {count} of {attempts:# attempts} of {arm}, the answer was malformed, and scores 0."
    ),
    "flagged_attempts": "During {count} of {attempts:# attempts} of {arm}, {flag}.",
    "preempted": (
        "The engine preempted requests of {arm}. What it prefilled again is in no count, "
        "so its prefill is a lower bound."
    ),
    "missed_hits": (
        "In {count} of {attempts:# attempts} of {arm} ({tasks}), the engine hit {tokens:,} fewer "
        "tokens than the model of its cache expects. That is {share:.0%} of the arm's uncached "
        "tokens, so its prefill, time and ρ* are not those of a sound cache. {likely_cause}"
    ),
    # Time and energy.
    "measured_later": (
        "{arm} was measured later than the other arms, not in turn with them, so a change in the "
        "machine would show in its time and energy."
    ),
    "some_attempts_slowed": (
        "The machine was busy or the engine was slowed during {count} of {attempts} attempts. "
        "Those tasks are left out of every arm's time and energy, which rest on the other "
        "{timed:# attempts}. Token counts are not affected."
    ),
    "all_tasks_slowed": (
        "No time or energy is given, since the machine was busy or the engine was slowed during "
        "{count} of {attempts} attempts. Token counts are not affected. For times, run it again "
        "on a quiet machine, with another --out."
    ),
    "timed_on_two_cards": (
        "The arms of {tasks:# tasks} were timed on different cards, so their time and energy are "
        "withheld. Token counts are not affected."
    ),
    "energy_partly_unknown": (
        "The energy of {count} of {attempts:# attempts} of {arm} is unknown, and so is its mean."
    ),
    "meters_disagree": (
        "The GPU's energy counter gives {share:.0%} of its integrated power samples "
        "({counter_j:,.0f} J against {sampled_j:,.0f} J). The figures are the counter's, and one "
        "of the two is wrong: do not publish joules from this run."
    ),
    "energy_from_samples": (
        "In {count} of {attempts:# attempts} a card's energy counter gave no figure, so their "
        "energy comes from power samples. Those can miss short bursts, and nothing checks them."
    ),
    "shared_reading_cut_short": (
        "Attempts that run at once share one reading of energy. Blocks in which one was cut short "
        "are left out of the differences in energy."
    ),
    "idle_drift": (
        "The idle baseline drifted between {least_w:.1f} and {most_w:.1f} W, so energy above idle "
        "is less certain than gross energy. Try a longer protocol.idle_s."
    ),
    # Profiles.
    "beyond_profile": (
        "{count:,} of {calls:# calls} are outside the profile's measured range ({limits}). Their "
        "time and energy are extrapolated, perhaps beyond the intervals. Calibrate for more "
        "--minutes, or on trajectories like these."
    ),
    "profile_of_other_model": (
        "The profile is of {profiled}, and these tokens are those of {model}."
    ),
    "profile_without_batches": (
        "This profile is of one request at a time, so it says nothing of several at once. "
        "rig calibrate also measures batches, where its engine is a server."
    ),
    "predicted_with_other_profile": (
        "The times of several agents at once are not from this profile. Predict again."
    ),
    "beyond_largest_batch": (
        "The profile's largest batch is {batch} requests, so the times of {agents} agents are "
        "extrapolated."
    ),
    # Capacity.
    "breaks_left_out": (
        "The count is of agents at work, so {pauses:# pauses} of over five minutes in the logs are "
        "taken to be as long as the median one."
    ),
    "request_limit": "The engine runs at most {requests} requests at once. See --max-num-seqs.",
    "attempts_do_not_fit": (
        "Up to {share:.0%} of the attempts do not fit the cache or the context, and end early. "
        "Above {limit:.0%}, the target counts as missed."
    ),
    "unlimited_cache": "The cache is taken to be unlimited. Give its size with --cache-gib.",
    "card_refused": "{reason}",
    "unlike_server": (
        "{comparison} So these recordings, or this cache, are unlike the server's, and the "
        "capacities may not hold for it."
    ),
}

# These are shown with the answer, because it cannot be read rightly without them.
PART_OF_THE_ANSWER = {
    "stored_part_of_answer": "{text}",
    "no_model_given": "No --model was given, so tokens are those of {model}.",
    "tokenizer_not_of_run": (
        "No --model was given, so tokens are those of {model}, not of {served}."
    ),
    "tokenizer_missing": (
        "The tokenizer of {model} could not be fetched, so tokens are those of {stand_in}, and "
        "their counts are approximate."
    ),
    "hits_modelled": (
        "The logs lack the hits of {calls:# calls}, so those are modelled for {cache}. Where they "
        "lack the tokens too, those are estimated from the length of the text."
    ),
    "output_estimated": (
        "The logs lack the output's count in {calls:# calls}, so those tokens are estimated from "
        "the replies' text."
    ),
    "calls_beyond_cap": (
        "The cap on calls, --max-calls, leaves out {calls:# logged calls}. Every figure is for the "
        "start of each conversation only."
    ),
    "counts_estimated": "In the recordings: {gap}.",
    "thinking_lost": (
        "The logs' model binds its thinking to all that came before it, so the edits of {arm} "
        "cost it {tokens:,.0f} tokens of thinking an attempt. They are left out of its later "
        "prompts."
    ),
    "cache_taken_away": (
        "These are not the logged hits: as --rho asks, only {rho:.0%} of the calls kept their "
        "cache, in every arm alike."
    ),
    "live_extra_calls": "The extra calls of {arm} are those measured in the run given as --live.",
    "no_live_extra_calls": (
        "The run given as --live measured no extra calls for {arm}. They are assumed to follow the "
        "policies there that edit in the same way, or else the usual rate."
    ),
    "no_energy": "Energy was not measured: {reason}.",
    "gate_behind": (
        "The gate rests on only {judged:,} of the {tasks:,} tasks so far: in the seeded order, "
        "the next one has begun and not ended."
    ),
    "arm_dropped": "{arm} was dropped as worse after {tasks} tasks. Its means are of those.",
    "no_replays": "Seconds and joules rest on replays, and no attempt has one that can be used.",
    "replayed_sample": (
        "Quality and tokens rest on {attempts:# attempts}, made many at once. Seconds and joules "
        "rest on {timed:,} of them, whose calls were sent again alone."
    ),
    "estimated_for_card": (
        "Seconds and joules for {model} under {engine} are estimated from the card's data sheet. "
        "The margin is ±{prefill_margin:.0%} for reading a prompt, and ±{decode_margin:.0%} for "
        "writing a reply. To measure them on your card, run rig calibrate. {remarks}"
    ),
}

# These say how the figures came about.
DETAILS = {
    "stored_note": "{text}",
    # Where the turns and the counts come from.
    "scripted": (
        "The replies are scripted. The commands, prefill, cache and grading are real, "
        "but these figures say nothing about a model's or a policy's quality."
    ),
    "replayed": (
        "The turns are recorded ones, held fixed. The figures are measured, but cannot show what "
        "an agent would do differently under a policy."
    ),
    "predicted": (
        "These figures are predicted by a model of the cache, not measured. The turns are held "
        "fixed, so they cannot show what an agent would do differently under a policy."
    ),
    "predicted_from_counts": (
        "The figures of the unedited history come from the provider's own counts. A policy's "
        "figures are those counts plus a predicted difference. The turns are held fixed, so they "
        "cannot show what the agent would do differently."
    ),
    "proxied": (
        "A proxy recorded these calls. An attempt is one conversation with its branches, or a "
        "sub-agent's, or a lone request, as for a title. "
        "Its wall time includes all waiting for the user. Nothing was graded, and the "
        "server's cache was not emptied first."
    ),
    "shared_calls": (
        "Every count is the engine's. Of {calls:# calls}, {shared:,} were another arm's too, and "
        "were sent once. Wall time is a replay's, plus the time that the attempt spent on its "
        "commands and its policy. GPU energy has idle power for that time."
    ),
    # The engine and the meters.
    "cache_layout": "{description}",
    "random_weights": "The weights are random: the work is real, but no text means anything.",
    "one_pass_replies": (
        "To save time, this study takes each prepared reply in one pass, and does not decode it. "
        "So the time and energy of output tokens are far too low. For the true ones, add --set "
        "engine.one_pass_replies=false."
    ),
    "arms_without_cache": "To run {arms} without prefix caching, {how}.",
    "no_counters": "The server gives no counters, so other clients could not be detected.",
    "waits": "After faults, the rig waited {waits:# times}, {seconds:,.0f} s in all.",
    "proxy_energy": (
        "Energy is that of the named cards while a call was open, shared equally among the calls "
        "open at once. Idle power was read for {idle_s} s as the proxy started. Any other use of "
        "the server, then or later, is in these figures."
    ),
    "proxy_without_energy": "Energy is unknown: {reason}.",
    "also_estimated_for_card": PART_OF_THE_ANSWER["estimated_for_card"],
    "from_profile": (
        "{figures} are predicted from a profile of {model} on {engine}, whose time was off by "
        "{error:.1%} on held-out attempts. The intervals of those ρ* cover the choice of tasks "
        "only."
    ),
    "in_profile": "In the profile: {text}",
    "no_times": (
        "Times need --card, or a profile with batches: run rig calibrate --url URL --model NAME "
        "against your server, and give --profile runs/calibration."
    ),
    # Tasks.
    "source_release": (
        "Some tasks ran on a source release, not in SWE-bench's image: these are not SWE-bench "
        "scores."
    ),
    "task_selection": "{text}",
    "unparsed_files": "{files:# source files} did not parse, and could not be preloaded.",
    # Logs and their prices.
    "gap_in_recordings": "In the recordings: {gap}.",
    "uncharged_calls": "{calls:# calls have} no counts in the logs, and cost nothing here.",
    "calls_outside_history": (
        "Every arm is charged {calls:# calls} outside the histories, such as those that were "
        "rewound, or an advisor's."
    ),
    "provider_totals": (
        "The provider counted {their_prompt:,} prompt tokens, {their_cached:,} of them cached, in "
        "{their_calls:# calls}. Here {arm} has {prompt:,.0f}, {cached:,.0f} of them cached, in "
        "{calls:# calls}."
    ),
    "provider_prompt_total": (
        "The provider counted {their_prompt:,} prompt tokens, in {their_calls:# calls}. Here "
        "{arm} has {prompt:,.0f}, {cached:,.0f} of them cached, in {calls:# calls}."
    ),
    "estimated_prefix": (
        "The estimated system prompts and tools have {tokens:,} tokens on average. To leave them "
        "out: --set protocol.estimate_prefix=false."
    ),
    "calls_of_model": "{model} answered {calls:# calls}: {figures}.",
    "list_prices": (
        "Dollars are the list prices of each call's model on its date, from the library "
        "genai-prices, for tokens alone. A subscription or a gateway may charge otherwise."
    ),
    "no_bill_expected": WARNINGS["no_bill"],
    # The load.
    "copies": (
        "Each recording stands for {agents} agents. Their prompts differ from where the "
        "recordings' tasks do, so they share no more of the cache than different tasks would."
    ),
    "at_logged_times": (
        "The requests were sent at their logged times, and model time includes their waits."
    ),
    "cache_kept_by_chance": (
        "In every arm alike, each call kept its cache with a chance of {rho:g}."
    ),
    "nothing_shared": "The attempts share no text in the cache, not even their system prompt.",
    "at_once_without_times": (
        "The table is for {agents} attempts at once, whose requests overlap as if a step took "
        "20 ms and 0.1 ms a token. For times and joules, give --card or --profile."
    ),
    "taking_turns": (
        "The table is for {agents} attempts that take turns on one cache, call by call. "
        "Requests that overlap hold more of the cache."
    ),
    "at_once": (
        "The table is for {agents} attempts at once. An attempt's time includes its waits for "
        "the others, and its energy is an equal share of its block's."
    ),
    "achieved_rho": (
        "Achieved ρ is the hits under load, divided by the modelled hits with no other traffic."
    ),
    # Policies.
    "filler_answers": (
        "With no live model, each model call of {arm} is charged at its stated length and answered "
        "with filler. A real answer could keep facts that count as lost here."
    ),
    "text_in_files": (
        "{arm} moves text to files, so an agent could read back the facts that it hides."
    ),
    "policy_assumes": "{assumption}",
    "marked_calls": (
        "Under {arm}, a call with {mark} prefilled {mean:,.0f} tokens on average (from {least:,} "
        "to {most:,}). See marks in the JSON."
    ),
    "marked_calls_and_baseline": (
        "Under {arm}, a call with {mark} prefilled {mean:,.0f} tokens on average (from {least:,} "
        "to {most:,}), where the baseline prefilled {baseline:,.0f}. See marks in the JSON."
    ),
    "cheapest_setting": (
        "Of {settings} settings of {policy}, the cheapest by {figure} is {arm}, if the agent "
        "takes the same steps."
    ),
    "bootstrap": "With a dozen clusters, the paper's 95% bootstrap covers about 90%.",
}

WORDINGS: dict[Rank, dict[str, str]] = {
    "warning": WARNINGS,
    "answer": PART_OF_THE_ANSWER,
    "detail": DETAILS,
}


class _Sentence(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        """Adds the counted nouns and the joined lists that the wordings use."""
        if format_spec.startswith("# "):
            return counted(value, format_spec.removeprefix("# "))
        if isinstance(value, list):
            return ", ".join(value)
        return format(value, format_spec)


def worded(note: Note) -> Caveat:
    """Gives a note its rank and its sentence."""
    for rank, wordings in WORDINGS.items():
        if note.kind in wordings:
            text = _Sentence().format(wordings[note.kind], **note.facts).rstrip()
            return Caveat(kind=note.kind, rank=rank, facts=note.facts, text=text)
    # A later release stored this kind, so its rank is not known here.
    text = f"{note.kind}: {note.facts}"
    return Caveat(kind=note.kind, rank="warning", facts=note.facts, text=text)


def sentences(notes: Iterable[Note]) -> list[str]:
    """Gives only the notes' words, for the plan and the self-checks, which need no ranks."""
    return [worded(note)["text"] for note in notes]


def in_words(notes: Iterable[Note]) -> Caveats:
    """Gives the keys of a JSON document that hold its notes. Each sentence stands once."""
    by_text = {caveat["text"]: caveat for caveat in map(worded, notes)}
    caveats = list(by_text.values())
    return Caveats(
        caveats=caveats,
        notes=[caveat["text"] for caveat in caveats if caveat["rank"] != "warning"],
        warnings=[caveat["text"] for caveat in caveats if caveat["rank"] == "warning"],
    )


def notes_in(caveats: Iterable[Caveat]) -> list[Note]:
    """Takes a document's notes out again, so that they can go into another."""
    return [Note(caveat["kind"], caveat["facts"]) for caveat in caveats]


def part_of_answer(caveats: Iterable[Caveat]) -> list[str]:
    """Gives the notes that the screen and the page show beside the answer, not under details."""
    return [caveat["text"] for caveat in caveats if caveat["rank"] == "answer"]


def condensed_warnings(caveats: Iterable[Caveat]) -> list[str]:
    """Gives the warnings for one screen, where the first of many damaged logs stands for all."""
    warnings = [caveat for caveat in caveats if caveat["rank"] == "warning"]
    damaged = [caveat["text"] for caveat in warnings if caveat["kind"] == "not_read"]
    if len(damaged) <= 1:
        return [caveat["text"] for caveat in warnings]
    others = [caveat["text"] for caveat in warnings if caveat["kind"] != "not_read"]
    return [*others, f"{damaged[0]} This is one of {len(damaged):,} such warnings."]
