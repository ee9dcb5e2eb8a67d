//! One row of the results: samples for each contender, and how ours stands to the best of the others.

use std::fmt;

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub const HEADING: &str = "\
| Work | Unit | Ours | Ours in C | Beside | Ratio | By round | Target | Held |
|---|---|---|---|---|---|---|---|---|";

pub const OURS: &str = "udapl";
pub const OURS_IN_C: &str = "udapl in C";

/// A bound on the ratio of our median to the best peer's.
#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

pub struct Series {
    pub name: String,
    pub samples: Vec<f64>,
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

impl Series {
    pub fn median(&self) -> f64 {
        median(self.samples.clone())
    }

    fn range(&self) -> (f64, f64) {
        self.samples.iter().fold((f64::MAX, f64::MIN), |(low, high), sample| (low.min(*sample), high.max(*sample)))
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ((low, high), median) = (self.range(), self.median());
        let digits = (2.0 - median.log10().floor()).clamp(0.0, 4.0) as usize;
        write!(f, "{median:.digits$}")?;
        if self.samples.len() > 1 { write!(f, " ({low:.digits$}–{high:.digits$})") } else { Ok(()) }
    }
}

pub struct Comparison {
    pub name: String,
    pub unit: &'static str,
    pub target: Target,
    /// The plot that it is a point of, and its message size.
    pub point: Option<(&'static str, usize)>,
    pub series: Vec<Series>,
}

impl Comparison {
    pub fn new(name: impl Into<String>, unit: &'static str, target: Target) -> Self {
        Self { name: name.into(), unit, target, point: None, series: Vec::new() }
    }

    pub fn record(&mut self, contender: &str, sample: f64) {
        match self.series.iter_mut().find(|series| series.name == contender) {
            Some(series) => series.samples.push(sample),
            None => self.series.push(Series { name: contender.into(), samples: vec![sample] }),
        }
    }

    pub fn find(&self, contender: &str) -> Option<&Series> {
        self.series.iter().find(|series| series.name == contender)
    }

    fn peers(&self) -> impl Iterator<Item = &Series> {
        self.series.iter().filter(|series| series.name != OURS && series.name != OURS_IN_C)
    }

    /// Our least favourable ratio to a peer.
    fn worst(&self, ratio: impl Fn(&Series, &Series) -> f64) -> Option<f64> {
        let ours = self.find(OURS).or(self.find(OURS_IN_C))?;
        let worse = if matches!(self.target, Target::AtMost(_)) { f64::max } else { f64::min };
        self.peers().map(|peer| ratio(ours, peer)).reduce(worse)
    }

    fn ratio(&self) -> Option<f64> {
        self.worst(|ours, peer| ours.median() / peer.median())
    }

    /// The median of each round's own ratio. A host that changes speed between rounds moves it less than it does `ratio`.
    fn ratio_by_round(&self) -> Option<f64> {
        self.worst(|ours, peer| median(ours.samples.iter().zip(&peer.samples).map(|(ours, its)| ours / its).collect()))
    }

    pub fn holds(&self) -> Option<bool> {
        self.ratio().map(|ratio| match self.target {
            Target::AtMost(bound) => ratio <= bound,
            Target::AtLeast(bound) => ratio >= bound,
        })
    }

    pub fn to_json(&self) -> Value {
        let series =
            self.series.iter().map(|it| json!({"name": it.name, "median": it.median(), "samples": it.samples}));
        json!({
            "name": self.name, "unit": self.unit, "target": self.target.to_string(), "ratio": self.ratio(),
            "ratio_by_round": self.ratio_by_round(), "holds": self.holds(), "contenders": series.collect::<Vec<_>>(),
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(bound) => write!(f, "≤ {bound}"),
            Self::AtLeast(bound) => write!(f, "≥ {bound}"),
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [ours, in_c] = [OURS, OURS_IN_C].map(|name| self.find(name).map(Series::to_string).unwrap_or_default());
        let peers = self.peers().map(|peer| format!("{} {peer}", peer.name)).collect::<Vec<_>>().join("; ");
        let [ratio, by_round] = [self.ratio(), self.ratio_by_round()].map(|ratio| ratio.unwrap_or(f64::NAN));
        let held = if self.holds() == Some(true) { "yes" } else { "**no**" };
        write!(
            f,
            "| {} | {} | {ours} | {in_c} | {peers} | {ratio:.2} | {by_round:.2} | {} | {held} |",
            self.name, self.unit, self.target
        )
    }
}

type Probe<'a> = Box<dyn Fn() -> Result<f64> + 'a>;

/// A comparison that has yet to run.
pub struct Planned<'a> {
    pub comparison: Comparison,
    probes: Vec<(&'static str, Probe<'a>)>,
    /// How many times the usual rounds it gets.
    repeats: u32,
}

impl<'a> Planned<'a> {
    pub fn new(name: impl Into<String>, unit: &'static str, target: Target) -> Self {
        Self { comparison: Comparison::new(name, unit, target), probes: Vec::new(), repeats: 1 }
    }

    pub fn with(mut self, contender: &'static str, probe: impl Fn() -> Result<f64> + 'a) -> Self {
        self.probes.push((contender, Box::new(probe)));
        self
    }

    pub fn repeated(self, repeats: u32) -> Self {
        Self { repeats, ..self }
    }

    pub fn plotted(mut self, plot: &'static str, size: usize) -> Self {
        self.comparison.point = Some((plot, size));
        self
    }

    /// Runs each contender once a round, so that a slow spell of the machine falls on all of them.
    pub fn run(mut self, rounds: u32) -> Result<Comparison> {
        for _ in 0..rounds.saturating_mul(self.repeats) {
            for (contender, probe) in &self.probes {
                let sample = probe().with_context(|| format!("{}: {contender}", self.comparison.name))?;
                self.comparison.record(contender, sample);
            }
        }
        Ok(self.comparison)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn comparison(target: Target) -> Comparison {
        let mut comparison = Comparison::new("work", "µs", target);
        for (name, sample) in [(OURS, 9.0), (OURS, 1.0), (OURS, 2.0), (OURS_IN_C, 0.1), ("a", 4.0), ("b", 1.0)] {
            comparison.record(name, sample);
        }
        comparison
    }

    #[test]
    fn our_median_is_set_against_the_best_peer_in_the_targets_direction() {
        let [lower, higher] = [Target::AtMost(0.9), Target::AtLeast(0.5)].map(comparison);
        assert_eq!((lower.ratio(), lower.holds()), (Some(2.0), Some(false)));
        assert_eq!((higher.ratio(), higher.holds()), (Some(0.5), Some(true)));
    }

    #[test]
    fn the_ratio_by_round_outlasts_a_change_of_speed_but_does_not_decide() {
        let mut comparison = Comparison::new("work", "µs", Target::AtMost(0.9));
        for (ours, peer) in [(1.0, 2.0), (4.0, 2.0), (4.0, 8.0)] {
            comparison.record(OURS, ours);
            comparison.record("peer", peer);
            comparison.record("slow peer", 100.0);
        }
        assert_eq!((comparison.ratio(), comparison.ratio_by_round()), (Some(2.0), Some(0.5)));
        assert_eq!(comparison.holds(), Some(false));
    }
}
