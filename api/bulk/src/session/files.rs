//! Making sure that a batch on a mapped file did reach the file.
//!
//! A transfer to or from pages that a file has lost can complete, with other bytes. So the file's owner checks it after
//! each piece, and the batch neither succeeds nor notifies until the last piece has passed.

use std::io;

use super::message::Message;
use super::{JobId, Session};
use crate::{Descriptor, Error, ErrorKind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum FileState {
    Intact,
    Damaged(String),
    TakenBack,
}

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
    /// A piece of a job on the peer's files has ended, or its rail `has_broken` under it.
    pub(super) fn check_files(&mut self, id: JobId, has_broken: bool) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.has_remote_files) else { return };
        job.file_check = match job.file_check {
            FileCheck::Passed => {
                let files = job.loans().iter().copied().filter(Descriptor::is_file).collect();
                self.channel.push(&Message::CheckFiles(id, has_broken, files));
                FileCheck::Asked
            }
            FileCheck::Asked | FileCheck::AskAgain { has_broken: false } => FileCheck::AskAgain { has_broken },
            unchanged => unchanged,
        };
    }

    /// Answers the peer's request.
    pub fn handle_files_checked(&mut self, job: JobId, state: FileState) {
        self.channel.push(&Message::FilesChecked(job, state));
    }

    /// A file of a job's has lost pages, so the job fails even if all its pieces end.
    pub fn handle_damage(&mut self, id: JobId, why: Error) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.file_check = FileCheck::Failed;
            self.abort(id, why);
        }
    }

    pub(super) fn take_file_state(&mut self, id: JobId, state: FileState) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.file_check != FileCheck::Failed) else { return };
        match state {
            FileState::Intact => {
                if let FileCheck::AskAgain { has_broken } = std::mem::replace(&mut job.file_check, FileCheck::Passed) {
                    self.check_files(id, has_broken);
                }
                self.advance(id);
            }
            FileState::Damaged(why) => {
                self.handle_damage(id, Error::io(io::ErrorKind::Other, format_args!("at the peer, {why}")));
            }
            FileState::TakenBack => {
                let why = "the peer took its file back before the batch had finished";
                self.handle_damage(id, Error::new(ErrorKind::Stale, why));
            }
        }
    }
}
