//! How a case ends early, and the checks that end it.

use std::fmt::Display;
use std::panic::Location;

use crate::rules::Rule;

pub(crate) type Outcome<T = ()> = Result<T, Stop>;

pub(crate) enum Stop {
    Failed {
        what: String,
        /// A rule that every case relies on, if the check was of one.
        rule: Option<&'static Rule>,
        at: &'static Location<'static>,
    },
    Skipped(String),
}

impl Stop {
    #[track_caller]
    pub fn failed(what: impl Display) -> Self {
        Self::Failed { what: what.to_string(), rule: None, at: Location::caller() }
    }

    pub fn skipped(why: impl Display) -> Self {
        Self::Skipped(why.to_string())
    }

    pub fn blame(mut self, broken: &'static Rule) -> Self {
        if let Self::Failed { rule, .. } = &mut self {
            rule.get_or_insert(broken);
        }
        self
    }
}

impl Display for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Failed { what, at, .. } => write!(f, "{what} ({at})"),
            Self::Skipped(why) => f.write_str(why),
        }
    }
}

impl<E: std::error::Error> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::failed(format_args!("a call failed: {error}"))
    }
}

macro_rules! fail {
    ($($what:tt)+) => {
        return Err($crate::outcome::Stop::failed(format_args!($($what)+)))
    };
}

macro_rules! check {
    ($condition:expr) => {
        check!($condition, "`{}` does not hold", stringify!($condition))
    };
    ($condition:expr, $($what:tt)+) => {
        if !$condition {
            fail!($($what)+)
        }
    };
}

macro_rules! check_eq {
    ($actual:expr, $expected:expr) => {
        match (&$actual, &$expected) {
            (actual, expected) if actual == expected => {}
            (actual, expected) => fail!("`{}` is {actual:?}, not {expected:?}", stringify!($actual)),
        }
    };
}

macro_rules! check_matches {
    ($actual:expr, $pattern:pat $(if $guard:expr)?) => {
        match $actual {
            $pattern $(if $guard)? => {}
            other => fail!("`{}` is {other:?}, not {}", stringify!($actual), stringify!($pattern $(if $guard)?)),
        }
    };
}
