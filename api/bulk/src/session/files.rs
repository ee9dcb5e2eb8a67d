//! Making sure that a batch on a mapped file did reach the file.
//!
//! A transfer to or from pages that a file has lost can complete, with other bytes. So the file's owner checks it after
//! each piece, and the batch neither succeeds nor notifies until the last piece has passed.

use std::io;

use super::Session;
use crate::message::{FileState, Message};
use crate::{Descriptor, Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileCheck {
    /// All the pieces that have ended have passed, or there is no file.
    Passed,
    Asked,
    /// More pieces have ended since the peer was asked.
    AskAgain {
        has_broken: bool,
    },
    Failed,
}

impl Session {
    /// A piece of the job has ended, or its rail `has_broken` under it.
    pub(super) fn check_files(&mut self, id: u64, has_broken: bool) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Some(plan) = &job.plan else { return };
        if let Err(error) = plan.memory.check_file(has_broken) {
            job.file_check = FileCheck::Failed;
            return self.abort(id, error);
        }
        if plan.remote.is_file() {
            job.file_check = match job.file_check {
                FileCheck::Passed => {
                    self.channel.push(Message::CheckFile(id, plan.remote, has_broken));
                    FileCheck::Asked
                }
                FileCheck::Asked | FileCheck::AskAgain { has_broken: false } => FileCheck::AskAgain { has_broken },
                unchanged => unchanged,
            };
        }
    }

    pub(super) fn answer_file_check(&mut self, job: u64, descriptor: Descriptor, has_broken: bool) {
        let state = match self.find_loan(descriptor).map(|lent| lent.check_file(has_broken)) {
            Some(Ok(())) => FileState::Intact,
            Some(Err(error)) => FileState::Damaged(error.to_string()),
            None => FileState::TakenBack,
        };
        self.channel.push(Message::FileChecked(job, state));
    }

    pub(super) fn take_file_state(&mut self, id: u64, state: FileState) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let asked = std::mem::replace(&mut job.file_check, FileCheck::Failed);
        match (state, asked) {
            (_, FileCheck::Failed) => {}
            (FileState::Intact, asked) => {
                job.file_check = FileCheck::Passed;
                if let FileCheck::AskAgain { has_broken } = asked {
                    self.check_files(id, has_broken);
                }
                self.advance(id);
            }
            (FileState::Damaged(why), _) => {
                self.abort(id, Error::io(io::ErrorKind::Other, format_args!("at the peer, {why}")));
            }
            (FileState::TakenBack, _) => {
                self.abort(
                    id,
                    Error::new(ErrorKind::Stale, "the peer took its file back before the batch had finished"),
                );
            }
        }
    }
}
