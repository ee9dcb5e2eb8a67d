//! What the harness knows of a case.

use udapl::Abilities;

use crate::outcome::Outcome;
use crate::rig::Rig;
use crate::rules::Rule;

pub(crate) struct Case {
    pub module: &'static str,
    pub promise: &'static str,
    pub rules: &'static [&'static Rule],
    pub run: fn(&Rig) -> Outcome,
    /// Whether both sides run it. Otherwise only the active one does.
    pub paired: bool,
    pub needs: Abilities,
    /// Whether it takes so long, or so much of a quiet machine, that it runs only on request.
    pub on_request: bool,
}

impl Case {
    pub const fn needs(self, needs: Abilities) -> Self {
        Self { needs: self.needs.union(needs), ..self }
    }

    pub const fn on_request(self) -> Self {
        Self { on_request: true, ..self }
    }

    pub fn name(&self) -> String {
        format!("{}::{}", self.module.rsplit("::").next().unwrap_or_default(), self.promise)
    }
}

macro_rules! case {
    ($paired:literal, $run:ident, $($rule:ident),+) => {
        $crate::case::Case {
            module: module_path!(),
            promise: stringify!($run),
            rules: &[$(&$crate::rules::$rule),+],
            run: $run,
            paired: $paired,
            needs: udapl::Abilities::empty(),
            on_request: false,
        }
    };
}

/// A case that one side runs alone, and its rules.
macro_rules! solo {
    ($($case:ident),+) => { case!(false, $($case),+) };
}

/// A case that both sides run at once, and its rules.
macro_rules! pair {
    ($($case:ident),+) => { case!(true, $($case),+) };
}
