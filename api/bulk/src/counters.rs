//! What an operator sees of an agent, its peers and their paths.

use std::fmt::{self, Display, Write};
use std::ops::AddAssign;
use std::time::Duration;

use crate::{Agent, Transport};

/// One way to a peer, with its counters.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Path {
    /// Its kind or its provider, and the peer's address on it.
    pub name: String,
    /// Its kind. Batches use all the paths of the best kind that is up.
    pub transport: Transport,
    /// Whether it can be used.
    pub state: PathState,
    /// The bytes that this side's batches have moved on it.
    pub bytes: u64,
    /// The bytes that the peer's batches have moved on it. The peer reports them, 0.1 s later.
    pub peer_bytes: u64,
    /// The bytes that this side has on their way.
    pub in_flight: u64,
    /// The requests of this side's that were in flight when it went down, and had to be repeated.
    pub retries: u64,
    /// Its recent speed while it was busy, in bytes per second; 0 before its first use.
    pub speed: f64,
    /// The time since its last sign of life, if it has given one. An idle path gives none.
    pub silence: Option<Duration>,
    /// Why it last went down, or could not connect. It is empty if that has never happened.
    pub cause: String,
}

/// Whether a [`Path`] can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PathState {
    /// It is connected.
    Up,
    /// It is not, or has failed and has yet to pass a probe. The side that connected keeps trying.
    Down,
}

impl Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, bytes, retries, cause, .. } = self;
        match self.state {
            PathState::Up => write!(f, "{name}: up, {bytes} bytes, {retries} retries"),
            PathState::Down => write!(f, "{name}: down ({cause}), {bytes} bytes, {retries} retries"),
        }
    }
}

macro_rules! counters {
    ($($kind:ident $name:ident: $meaning:literal,)*) => {
        /// Totals since an agent was made or a peer connected, and the present depths of their queues.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $(#[doc = $meaning] pub $name: u64,)*
        }

        impl Counters {
            /// Each with its name.
            pub fn named(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($name), self.$name)),*]
            }

            /// The kind and the meaning of each, in the same order.
            const KINDS: &[(&str, &str)] = &[$((stringify!($kind), $meaning)),*];
        }

        impl AddAssign<&Counters> for Counters {
            fn add_assign(&mut self, other: &Self) {
                $(self.$name = self.$name.saturating_add(other.$name);)*
            }
        }
    };
}
counters! {
    counter batches: "Batches that succeeded.",
    counter failed_batches: "Batches that failed, were cancelled or timed out.",
    counter bytes_read: "Bytes that this side's batches have read.",
    counter bytes_written: "Bytes that this side's batches have written.",
    counter bytes_read_by_peers: "Bytes that peers report having read from this side's loans.",
    counter bytes_written_by_peers: "Bytes that peers report having written to this side's loans.",
    counter bytes_staged: "Bytes that this side's GPUs have copied for batches, in place of a card's reaching them.",
    counter notifications_sent: "Notifications that have been sent.",
    counter notifications_received: "Notifications that have arrived.",
    gauge peers: "Peers that are connected.",
    gauge running_batches: "Batches and confirmed notifications that have no outcome yet.",
    gauge queued_bytes: "Bytes of those that wait to be posted.",
    gauge bytes_in_flight: "Bytes that have been posted and have not finished.",
    gauge unsent_notifications: "Notifications that wait until the peer has read earlier ones.",
    gauge unread_notifications: "Notifications that this program has not taken.",
}

/// A metric of each path: its name, its kind, its meaning and its value.
type PathMetric = (&'static str, &'static str, &'static str, fn(&Path) -> Option<f64>);

const PATH_METRICS: &[PathMetric] = &[
    ("up", "gauge", "Whether the path can be used.", |it| Some(u8::from(it.state == PathState::Up).into())),
    ("bytes_total", "counter", "Bytes that this side's batches have moved on it.", |it| Some(it.bytes as f64)),
    ("peer_bytes_total", "counter", "Bytes that the peer's batches have moved on it.", |it| Some(it.peer_bytes as f64)),
    ("retries_total", "counter", "Requests that were repeated because it went down.", |it| Some(it.retries as f64)),
    ("bytes_in_flight", "gauge", "Bytes that this side has on their way.", |it| Some(it.in_flight as f64)),
    ("speed_bytes_per_second", "gauge", "Its recent speed while it was busy.", |it| Some(it.speed)),
    ("silence_seconds", "gauge", "The time since its last sign of life.", |it| Some(it.silence?.as_secs_f64())),
];

fn label(name: &str, value: impl Display) -> String {
    let value = value.to_string().replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    format!("{name}=\"{value}\"")
}

impl Agent {
    /// The totals of all the peers that it has had, and the queues of those that it has.
    pub fn counters(&self) -> Counters {
        if self.0.is_inherited() {
            return Counters::default();
        }
        // A peer moves from the one to the other under this lock.
        let peers = self.0.peers.lock();
        let (mut all, live): (_, Vec<_>) = (peers.departed.clone(), peers.live.values().cloned().collect());
        drop(peers);
        live.iter().for_each(|peer| all += &peer.counters());
        all
    }

    /// Its [counters](Self::counters) and those of each peer's paths, in Prometheus's text format.
    pub fn prometheus(&self) -> String {
        let mut text = String::new();
        self.write_metrics(&mut text).expect("a string takes any text");
        text
    }

    fn write_metrics(&self, text: &mut String) -> fmt::Result {
        let agent = label("agent", self.name());
        for ((name, value), (kind, meaning)) in self.counters().named().into_iter().zip(Counters::KINDS) {
            let name = format!("udapl_{name}{}", if *kind == "counter" { "_total" } else { "" });
            writeln!(text, "# HELP {name} {meaning}\n# TYPE {name} {kind}\n{name}{{{agent}}} {value}")?;
        }
        let mut paths = Vec::new();
        for peer in self.peers() {
            // Two sessions can have the same name and address, and two paths the same name.
            let about = [label("peer", peer.name()), label("address", peer.address()), label("session", peer.id())];
            for (index, path) in peer.paths().into_iter().enumerate() {
                let own = [label("path", &path.name), label("index", index), label("transport", path.transport)];
                paths.push((format!("{agent},{},{}", about.join(","), own.join(",")), path));
            }
        }
        for (name, kind, meaning, value) in PATH_METRICS {
            writeln!(text, "# HELP udapl_path_{name} {meaning}\n# TYPE udapl_path_{name} {kind}")?;
            for (labels, value) in paths.iter().filter_map(|(labels, path)| Some((labels, value(path)?))) {
                writeln!(text, "udapl_path_{name}{{{labels}}} {value}")?;
            }
        }
        Ok(())
    }
}
