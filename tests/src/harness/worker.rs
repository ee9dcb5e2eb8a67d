//! The two sides of a run.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{TryRecvError, never, select};
use udapl::{Abilities, AdapterOptions};

use super::{Line, Message, Verdict, Worker, journal, remote};
use crate::case::Case;
use crate::outcome::{Outcome, Stop};
use crate::rig::{Peer, Rig};
use crate::rules::Rule;
use crate::{Subject, cases};

/// After one side fails, the time that the other has to add what it saw.
const SECOND_OPINION: Duration = Duration::from_millis(300);

struct Passive {
    line: Line,
    process: Option<Worker>,
}

/// Runs the cases that the supervisor names, until it closes the line.
pub(super) fn lead(subject: &Subject, number: &str, supervisor: &Line) -> io::Result<()> {
    let abilities = (subject.open)(&AdapterOptions::default()).map(|adapter| adapter.attributes().abilities);
    let mut passive: Option<Passive> = None;
    while let Some((index, case)) = next_case(supervisor) {
        let verdict = match &abilities {
            Err(error) => Verdict::Failed(format!("the adapter does not open: {error}")),
            Ok(abilities) if !abilities.contains(case.needs) => {
                let missing: Vec<_> = (case.needs - *abilities).iter_names().map(|(name, _)| name).collect();
                Verdict::Skipped(format!("the provider does not declare {}", missing.join(" or ")))
            }
            Ok(_) if !case.paired => conduct(subject, case, None),
            Ok(abilities) => {
                passive.take_if(|passive| passive.line.control.try_recv() == Err(TryRecvError::Disconnected));
                let passive = match &mut passive {
                    Some(passive) => passive,
                    none => none.insert(Passive::start(subject, number, *abilities)?),
                };
                passive.line.send(&Message::Run(index));
                conduct(subject, case, Some(passive))
            }
        };
        supervisor.send(&Message::Verdict(verdict));
    }
    Ok(())
}

/// Plays the passive side of the cases that the active worker names, until it closes the line.
pub(super) fn follow(subject: &Subject, line: &Line) {
    while let Some((_, case)) = next_case(line) {
        let (subject, line) = (subject.clone(), line.clone());
        thread::spawn(move || line.send(&Message::Verdict(play(&subject, case, Peer::new(false, Some(line.clone()))))));
    }
}

fn next_case(line: &Line) -> Option<(usize, &'static Case)> {
    let Ok(Message::Run(index)) = line.control.recv() else { return None };
    Some((index, cases::all().nth(index)?))
}

impl Passive {
    fn start(subject: &Subject, number: &str, abilities: Abilities) -> io::Result<Self> {
        if let Some(address) = remote::other_host()? {
            return Ok(Self { line: Line::new(remote::Ticket::inherited().connect(address)?.into())?, process: None });
        }
        let (line, far) = Line::pair()?;
        if abilities.contains(Abilities::CROSS_PROCESS) {
            return Ok(Self { line, process: Some(Worker::start(&format!("passive:{number}"), &[], far)?) });
        }
        let (subject, far) = (subject.clone(), Line::new(far)?);
        thread::spawn(move || follow(&subject, &far));
        Ok(Self { line, process: None })
    }
}

/// Plays the active side, and returns when both sides have passed or one has failed.
fn conduct(subject: &Subject, case: &'static Case, mut passive: Option<&mut Passive>) -> Verdict {
    let (to_conductor, mut ours) = crossbeam_channel::bounded(1);
    let line = passive.as_ref().map(|passive| passive.line.clone());
    let mut theirs = line.as_ref().map_or_else(never, |line| line.control.clone());
    let subject = subject.clone();
    // Each case has a new thread, so the network namespace that it may enter ends with it.
    thread::spawn(move || to_conductor.send(play(&subject, case, Peer::new(true, line))));

    let (mut overall, mut limit) = (Verdict::Passed, never());
    for _ in 0..if passive.is_some() { 2 } else { 1 } {
        let verdict = select! {
            recv(ours) -> verdict => {
                ours = never();
                verdict.unwrap_or_else(|_| Verdict::Failed(report(case, None, "the active side gave no verdict")))
            }
            recv(theirs) -> message => {
                theirs = never();
                if let Ok(Message::Verdict(verdict)) = message {
                    verdict
                } else {
                    let process = passive.as_mut().and_then(|passive| passive.process.as_mut());
                    let fate = process.map_or("its line closed".into(), Worker::fate);
                    Verdict::Failed(report(case, None, &format!("the passive side's process ended: {fate}")))
                }
            }
            recv(limit) -> _ => break,
        };
        overall = match (overall, verdict) {
            (Verdict::Failed(first), Verdict::Failed(second)) => {
                // The rules have been quoted once.
                let seen = second.split_once("\n  seen").map_or(&*second, |(_, seen)| seen);
                Verdict::Failed(format!("{first}\n  then seen{seen}"))
            }
            (failed @ Verdict::Failed(_), _) | (_, failed @ Verdict::Failed(_)) => failed,
            (Verdict::Passed, other) | (other, _) => other,
        };
        if matches!(overall, Verdict::Failed(_)) {
            limit = crossbeam_channel::after(SECOND_OPINION);
        }
    }
    overall
}

fn play(subject: &Subject, case: &Case, peer: Peer) -> Verdict {
    let side = if peer.is_active() { "active" } else { "passive" };
    journal::take();
    let (rule, what) = match catch_unwind(AssertUnwindSafe(|| play_and_close(subject, case, peer))) {
        Ok(Ok(())) => return Verdict::Passed,
        Ok(Err(Stop::Skipped(why))) => return Verdict::Skipped(why),
        Ok(Err(Stop::Failed { what, rule, at })) => (rule, format!("{what} ({side} side, {at})")),
        Err(_) => (None, format!("the {side} side panicked, as printed above")),
    };
    Verdict::Failed(report(case, rule, &(what + &journal::take())))
}

fn play_and_close(subject: &Subject, case: &Case, peer: Peer) -> Outcome {
    let rig = Rig::open(subject, peer)?;
    match (case.run)(&rig) {
        Ok(()) => rig.finish(None),
        Err(Stop::Skipped(why)) => rig.finish(Some(why.clone())).and(Err(Stop::Skipped(why))),
        failed => {
            // Closing could hang, and would give the other side a failure that hides this one.
            std::mem::forget(rig);
            failed
        }
    }
}

/// Quotes the rules that a failed case stands for, `first` first, and says what was seen.
pub(super) fn report(case: &Case, first: Option<&Rule>, seen: &str) -> String {
    let others = case.rules.iter().copied().filter(|rule| Some(*rule) != first);
    let rules: String =
        first.into_iter().chain(others).map(|rule| format!("\n  rule {}: {}", rule.name(), rule.text)).collect();
    format!("broken promise: {}{rules}\n  seen: {seen}", case.promise.replace('_', " "))
}
