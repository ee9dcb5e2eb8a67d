//! One piece of work: samples for each contender, and how each of ours stands to the best of its peers.

use std::fmt;

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub const HEADING: &str = "\
| Work | Unit | Ours | Best peer | Limit | Ratio | Target | Held |
|---|---|---|---|---|---|---|---|";

/// The name of ours, where a comparison has only one.
pub const OURS: &str = "udapl";

/// A bound on the ratio of our figure to a peer's.
#[derive(Clone, Copy)]
#[allow(clippy::enum_variant_names, reason = "they read as the targets do")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// The figures are times, so the ratio is the peer's to ours.
    AtLeastAsFast(f64),
}

impl Target {
    fn with_bound(self, bound: f64) -> Self {
        match self {
            Self::AtMost(_) => Self::AtMost(bound),
            Self::AtLeast(_) => Self::AtLeast(bound),
            Self::AtLeastAsFast(_) => Self::AtLeastAsFast(bound),
        }
    }
}

/// Where a contender's messages lie. The faster kind comes last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Memory {
    Heap,
    Library,
}

#[derive(Clone, Copy)]
pub enum Role {
    /// It has a row of its own, beside the peers whose memory is no faster.
    Ours(Memory, Target),
    Peer(Memory),
    /// What the machine does with no library. It is shown, and judges nothing.
    Limit,
}

impl Role {
    pub const PEER: Self = Self::Peer(Memory::Heap);

    pub fn ours(target: Target) -> Self {
        Self::Ours(Memory::Heap, target)
    }
}

/// One run's result.
#[derive(Clone, Copy)]
pub struct Sample {
    pub figure: f64,
    /// Microseconds of processor time for each message, in both processes, where they do not simply poll.
    pub processor: Option<f64>,
}

impl From<f64> for Sample {
    fn from(figure: f64) -> Self {
        Self { figure, processor: None }
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.figure, self.processor.map(|time| format!(" {time}")).unwrap_or_default())
    }
}

impl std::str::FromStr for Sample {
    type Err = std::num::ParseFloatError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (figure, processor) = text.split_once(' ').map_or((text, None), |(figure, time)| (figure, Some(time)));
        Ok(Self { figure: figure.parse()?, processor: processor.map(str::parse).transpose()? })
    }
}

pub struct Series {
    pub name: String,
    pub role: Role,
    /// One for each round.
    pub samples: Vec<f64>,
    processor: Vec<f64>,
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

impl Series {
    pub fn median(&self) -> f64 {
        median(self.samples.clone())
    }

    fn digits(&self) -> usize {
        (2.0 - self.median().log10().floor()).clamp(0.0, 3.0) as usize
    }

    fn with_range(&self) -> String {
        let (samples, digits) = (self.samples.iter().copied(), self.digits());
        let (low, high) = (samples.clone().fold(f64::MAX, f64::min), samples.fold(f64::MIN, f64::max));
        let range = if low < high { format!(" ({low:.digits$}–{high:.digits$})") } else { String::new() };
        let processor = self.processor_time().map(|time| format!(", CPU {time:.1} µs")).unwrap_or_default();
        format!("{:.digits$}{range}{processor}", self.median())
    }

    fn processor_time(&self) -> Option<f64> {
        (!self.processor.is_empty()).then(|| median(self.processor.clone()))
    }
}

pub struct Comparison {
    pub name: String,
    pub unit: &'static str,
    /// The plot that it is a point of, and its message size.
    pub point: Option<(&'static str, usize)>,
    pub series: Vec<Series>,
    /// A second target: the most processor time that ours may take, as a multiple of the peer's.
    processor_bound: Option<f64>,
}

impl Comparison {
    pub fn new(name: impl Into<String>, unit: &'static str) -> Self {
        Self { name: name.into(), unit, point: None, series: Vec::new(), processor_bound: None }
    }

    pub fn record(&mut self, contender: &str, role: Role, sample: impl Into<Sample>) {
        let Sample { figure, processor } = sample.into();
        let place = self.series.iter().position(|series| series.name == contender).unwrap_or_else(|| {
            self.series.push(Series { name: contender.into(), role, samples: Vec::new(), processor: Vec::new() });
            self.series.len() - 1
        });
        self.series[place].samples.push(figure);
        self.series[place].processor.extend(processor);
    }

    pub fn find(&self, contender: &str) -> Option<&Series> {
        self.series.iter().find(|series| series.name == contender)
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.series.iter().filter_map(|ours| {
            let Role::Ours(memory, target) = ours.role else { return None };
            let peers = self.series.iter().filter(|peer| matches!(peer.role, Role::Peer(its) if its <= memory));
            let rows = peers.map(|peer| {
                let rounds = ours.samples.iter().zip(&peer.samples);
                let invert = matches!(target, Target::AtLeastAsFast(_));
                let ratio = median(rounds.map(|(ours, its)| if invert { its / ours } else { ours / its }).collect());
                Row { comparison: self, ours, peer, target, ratio }
            });
            rows.min_by(|one, other| one.margin().total_cmp(&other.margin()))
        })
    }
}

/// One of ours, beside the peer that it compares worst with.
pub struct Row<'a> {
    comparison: &'a Comparison,
    ours: &'a Series,
    peer: &'a Series,
    target: Target,
    /// The median of each round's own ratio, which a host that changes speed between rounds moves little.
    ratio: f64,
}

impl Row<'_> {
    fn margin(&self) -> f64 {
        match self.target {
            Target::AtMost(bound) => bound - self.ratio,
            Target::AtLeast(bound) | Target::AtLeastAsFast(bound) => self.ratio - bound,
        }
    }

    pub fn holds(&self) -> bool {
        self.margin() >= 0.0 && self.processor().is_none_or(|(ratio, bound)| ratio <= bound)
    }

    /// Our processor time as a multiple of the peer's, and its bound, if it has one.
    fn processor(&self) -> Option<(f64, f64)> {
        let ratios = self.ours.processor.iter().zip(&self.peer.processor).map(|(ours, its)| ours / its);
        self.comparison.processor_bound.map(|bound| (median(ratios.collect()), bound))
    }

    fn name(&self) -> String {
        let work = &self.comparison.name;
        if self.ours.name == OURS { work.clone() } else { format!("{work}, {}", self.ours.name) }
    }

    pub fn to_json(&self) -> Value {
        let all = self.comparison.series.iter();
        let series = all.map(
            |it| json!({"name": it.name, "median": it.median(), "samples": it.samples, "cpu_us": it.processor_time()}),
        );
        json!({
            "name": self.name(), "unit": self.comparison.unit, "target": self.target.to_string(), "ratio": self.ratio,
            "ratio_by_round": self.ratio, "holds": self.holds(), "contenders": series.collect::<Vec<_>>(),
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(bound) => write!(f, "≤ {bound}"),
            Self::AtLeast(bound) | Self::AtLeastAsFast(bound) => write!(f, "≥ {bound}"),
        }
    }
}

impl fmt::Display for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = self.comparison.series.iter().find(|series| matches!(series.role, Role::Limit));
        let limit = limit.map(|it| format!("{} {:.*}", it.name, it.digits(), it.median())).unwrap_or_default();
        let (ours, peer) = (self.ours.with_range(), format!("{} {}", self.peer.name, self.peer.with_range()));
        let (name, unit, held) = (self.name(), self.comparison.unit, if self.holds() { "yes" } else { "**no**" });
        let (mut ratio, mut target) = (format!("{:.2}", self.ratio), self.target.to_string());
        if let Some((processor, bound)) = self.processor() {
            (ratio, target) = (format!("{ratio}, CPU {processor:.2}"), format!("{target}, CPU ≤ {bound}"));
        }
        write!(f, "| {name} | {unit} | {ours} | {peer} | {limit} | {ratio} | {target} | {held} |")
    }
}

type Probe<'a> = Box<dyn Fn() -> Result<Sample> + 'a>;

/// For work whose speed depends on where the host has placed the two CPUs.
struct Placement<'a> {
    is_far: Box<dyn Fn() -> Result<bool> + 'a>,
    /// Gives the bound for one of ours, by its name, with the CPUs far apart. Its role has the bound for near ones.
    far_bound: Box<dyn Fn(&str) -> f64>,
}

/// A comparison that has yet to run.
pub struct Planned<'a> {
    pub comparison: Comparison,
    probes: Vec<(&'static str, Role, Probe<'a>)>,
    /// How many times the usual rounds it gets.
    repeats: u32,
    placement: Option<Placement<'a>>,
}

impl<'a> Planned<'a> {
    pub fn new(name: impl Into<String>, unit: &'static str) -> Self {
        Self { comparison: Comparison::new(name, unit), probes: Vec::new(), repeats: 1, placement: None }
    }

    pub fn with<S: Into<Sample>>(
        mut self,
        contender: &'static str,
        role: Role,
        probe: impl Fn() -> Result<S> + 'a,
    ) -> Self {
        self.probes.push((contender, role, Box::new(move || probe().map(Into::into))));
        self
    }

    pub fn repeated(self, repeats: u32) -> Self {
        Self { repeats, ..self }
    }

    pub fn by_placement(
        self,
        is_far: impl Fn() -> Result<bool> + 'a,
        far_bound: impl Fn(&str) -> f64 + 'static,
    ) -> Self {
        Self { placement: Some(Placement { is_far: Box::new(is_far), far_bound: Box::new(far_bound) }), ..self }
    }

    /// Every contender must give its processor time.
    pub fn with_processor_bound(mut self, bound: Option<f64>) -> Self {
        self.comparison.processor_bound = bound;
        self
    }

    pub fn plotted(mut self, plot: &'static str, size: usize) -> Self {
        self.comparison.point = Some((plot, size));
        self
    }

    /// Runs each contender once, so that a slow spell of the machine falls on all of them.
    fn round(&self) -> Result<Vec<Sample>> {
        let name = &self.comparison.name;
        let samples =
            self.probes.iter().map(|(contender, _, probe)| probe().with_context(|| format!("{name}: {contender}")));
        samples.collect()
    }

    /// Gives one comparison, or one for each placement that some round had.
    pub fn run(self, rounds: u32) -> Result<Vec<Comparison>> {
        let mut results = if self.placement.is_some() { [", near", ", far"] } else { [""; 2] }.map(|suffix| {
            Comparison { name: self.comparison.name.clone() + suffix, series: Vec::new(), ..self.comparison }
        });
        let is_far = || self.placement.as_ref().map_or(Ok(false), |placement| (placement.is_far)());
        let (mut left, mut was_far) = (rounds.saturating_mul(self.repeats), is_far()?);
        while left > 0 {
            let (samples, ended_far) = (self.round()?, is_far()?);
            // If the CPUs have moved, the contenders had different placements.
            if std::mem::replace(&mut was_far, ended_far) != ended_far {
                continue;
            }
            for (&(contender, mut role, _), sample) in self.probes.iter().zip(samples) {
                if let (Role::Ours(_, target), Some(placement), true) = (&mut role, &self.placement, ended_far) {
                    *target = target.with_bound((placement.far_bound)(contender));
                }
                results[usize::from(ended_far)].record(contender, role, sample);
            }
            left -= 1;
        }
        Ok(results.into_iter().filter(|comparison| !comparison.series.is_empty()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(rounds: &[&[(&str, Role, f64)]]) -> Vec<(String, f64, bool)> {
        let mut comparison = Comparison::new("work", "µs");
        rounds.concat().into_iter().for_each(|(name, role, sample)| comparison.record(name, role, sample));
        comparison.rows().map(|row| (row.peer.name.clone(), row.ratio, row.holds())).collect()
    }

    #[test]
    fn each_of_ours_is_set_against_the_best_peer_in_its_targets_direction() {
        let round = [
            ("low", Role::ours(Target::AtMost(0.9)), 2.0),
            ("high", Role::ours(Target::AtLeast(0.5)), 2.0),
            ("fast", Role::ours(Target::AtLeastAsFast(1.0)), 2.0),
            ("a", Role::PEER, 4.0),
            ("b", Role::PEER, 1.0),
            ("limit", Role::Limit, 0.1),
        ];
        assert_eq!(verdicts(&[&round]), [("b".into(), 2.0, false), ("a".into(), 0.5, true), ("b".into(), 0.5, false)]);
    }

    #[test]
    fn a_peer_on_its_own_memory_judges_only_ours_on_ours() {
        let [on_heap, on_library] = [Memory::Heap, Memory::Library].map(|it| Role::Ours(it, Target::AtLeast(1.0)));
        let round = [
            ("h", on_heap, 2.0),
            ("l", on_library, 2.0),
            ("a", Role::PEER, 1.0),
            ("b", Role::Peer(Memory::Library), 4.0),
        ];
        assert_eq!(verdicts(&[&round]), [("a".into(), 2.0, true), ("b".into(), 0.5, false)]);
    }

    #[test]
    fn a_fast_row_fails_if_it_takes_too_much_processor_time() {
        let holds = |processor| {
            let mut comparison = Comparison { processor_bound: Some(2.0), ..Comparison::new("work", "µs") };
            comparison.record(OURS, Role::ours(Target::AtMost(1.0)), Sample { figure: 1.0, processor });
            comparison.record("a", Role::PEER, Sample { figure: 2.0, processor: Some(1.0) });
            comparison.rows().all(|row| row.holds())
        };
        assert!(holds(Some(2.0)) && !holds(Some(2.1)));
    }

    #[test]
    fn each_placement_has_its_own_rounds_and_target_and_a_round_that_spans_a_move_is_run_again() {
        let (round, is_far) = (&std::cell::Cell::new(0), [false, false, true, true]);
        let ours = move || Ok(f64::from(round.replace(round.get() + 1) + 1));
        let planned = Planned::new("work", "GB/s").with(OURS, Role::ours(Target::AtLeast(1.0)), ours);
        let planned = planned.with("a", Role::PEER, || Ok(1.0));
        let results = planned.by_placement(move || Ok(is_far[round.get() as usize]), |_| 4.0).run(2).unwrap();
        let rows = results.iter().flat_map(Comparison::rows).map(|row| (row.name(), row.ratio, row.holds()));
        let expected = [("work, near".into(), 1.0, true), ("work, far".into(), 3.0, false)];
        assert_eq!(rows.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn the_ratio_outlasts_a_change_of_speed_between_rounds() {
        let round = |ours, its| [(OURS, Role::ours(Target::AtMost(0.9)), ours), ("a", Role::PEER, its)];
        assert_eq!(verdicts(&[&round(1.0, 2.0), &round(4.0, 2.0), &round(4.0, 8.0)]), [("a".into(), 0.5, true)]);
    }
}
