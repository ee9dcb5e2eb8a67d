//! The result of one check.

use std::fmt::{self, Display};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Ok,
    /// Worth knowing, and no cause for failure.
    Note,
    Problem,
}

#[derive(Debug)]
pub struct Finding {
    pub level: Level,
    pub subject: String,
    pub what: String,
    pub fix: Option<String>,
}

impl Finding {
    pub fn ok(subject: &str, what: impl Display) -> Self {
        Self { level: Level::Ok, subject: subject.into(), what: what.to_string(), fix: None }
    }

    pub fn note(subject: &str, what: impl Display, fix: impl Display) -> Self {
        Self { level: Level::Note, fix: Some(fix.to_string()), ..Self::ok(subject, what) }
    }

    pub fn problem(subject: &str, what: impl Display, fix: impl Display) -> Self {
        Self { level: Level::Problem, ..Self::note(subject, what, fix) }
    }

    /// A problem from one of the library's errors, which give their remedy after a semicolon if they know one.
    pub fn from_error(subject: &str, error: impl Display, other_fix: impl Display) -> Self {
        let message = error.to_string();
        match message.split_once("; ").filter(|_| !message.contains('\n')) {
            Some((what, fix)) => Self::problem(subject, what, fix),
            None => Self::problem(subject, message, other_fix),
        }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = ["ok", "note", "PROBLEM"][self.level as usize];
        write!(f, "{level:<9}{}: {}", self.subject, self.what.replace('\n', "\n         "))?;
        self.fix.iter().try_for_each(|fix| write!(f, "\n         fix: {fix}"))
    }
}
