//! The process that the user started: it lists the cases, and has a worker run each under a time limit.

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;

use crossbeam_channel::RecvTimeoutError;
use libtest_mimic::{Arguments, Completion, Trial};
use locks::Mutex;

use super::{Line, Message, Verdict, Worker, remote, time_limit, worker};
use crate::case::Case;
use crate::{Subject, cases};

struct Supervisor {
    subjects: Vec<Subject>,
    /// The active worker, with its subject's number.
    current: Option<(usize, Worker, Line)>,
}

pub(crate) fn supervise(subjects: &[Subject], options: Vec<OsString>) -> io::Result<ExitCode> {
    if let (Some(address), Some(subject)) = (remote::serving_address()?, subjects.first()) {
        return remote::serve(address, subject).map(|()| ExitCode::SUCCESS);
    }
    let mut arguments = Arguments::from_iter(std::iter::once("udapl-conformance".into()).chain(options));
    // Cases lower limits and cut links, so they run one at a time.
    arguments.test_threads = Some(1);
    let (run, mut subjects) = (remote::other_host()?.map(remote::join).transpose()?, subjects.to_vec());
    for subject in &mut subjects {
        subject.environment.extend(run.as_ref().map(|(ticket, _)| ticket.setting()));
    }

    let supervisor = Arc::new(Mutex::new(Supervisor { subjects: subjects.clone(), current: None }));
    let mut trials = Vec::new();
    for (number, subject) in subjects.iter().enumerate() {
        trials.extend(cases::all().enumerate().map(|(index, case)| {
            let supervisor = supervisor.clone();
            let run = move || match supervisor.lock().run(number, index, case)? {
                Verdict::Passed => Ok(Completion::Completed),
                Verdict::Skipped(why) => Ok(Completion::ignored_with(why)),
                Verdict::Failed(why) => Err(why.into()),
            };
            Trial::ignorable_test(format!("{}::{}", subject.label, case.name()), run).with_ignored_flag(case.on_request)
        }));
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}

impl Supervisor {
    fn run(&mut self, number: usize, index: usize, case: &Case) -> io::Result<Verdict> {
        let (mut process, line) = match self.current.take().filter(|(current, ..)| *current == number) {
            Some((_, process, line)) => (process, line),
            None => {
                let (line, far) = Line::pair()?;
                (Worker::start(&format!("active:{number}"), &self.subjects[number].environment, far)?, line)
            }
        };
        line.send(&Message::Run(index));
        let limit = 4 * time_limit();
        let broken = |what: String| Verdict::Failed(worker::report(case, None, &what));
        let verdict = match line.control.recv_timeout(limit) {
            Ok(Message::Verdict(verdict)) => verdict,
            Err(RecvTimeoutError::Timeout) => broken(format!("the case hung, and was stopped after {limit:?}")),
            _ => broken(format!("the active side's process ended: {}", process.fate())),
        };
        if !matches!(verdict, Verdict::Failed(_)) {
            self.current = Some((number, process, line));
        }
        Ok(verdict)
    }
}
