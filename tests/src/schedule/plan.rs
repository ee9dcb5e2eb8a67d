//! What a schedule says. Every process of a run makes the same one from the seed.

use std::fmt;

use udapl::{Close, Op, PostFlags};

pub(super) const MAX_LINKS: usize = 2;
pub(super) const MAX_AREAS: usize = 12;
/// The two processes are sides 0 and 1, printed as these.
pub(super) const SIDES: [char; 2] = ['A', 'B'];

#[derive(Default)]
pub(super) struct Schedule {
    /// How many of the sides have `UDAPL_SHM_COPY=ring`.
    pub on_ring: usize,
    /// The side that connects.
    pub active: usize,
    pub queues: [Queues; 2],
    pub max_reads: u32,
    pub links: Vec<Link>,
    pub areas: Vec<Area>,
    /// By side. A receive's cookie is its index.
    pub receives: [Vec<Receive>; 2],
    /// Each side takes its own steps in order. Only `Meet` orders them against the other side's.
    pub steps: Vec<(usize, Step)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Queues {
    #[default]
    One,
    /// Receives complete on an event queue of their own.
    Split,
    /// One event queue, and a shared receive queue for all links.
    Shared,
}

/// A connection between the two sides.
#[derive(Default)]
pub(super) struct Link {
    /// By side. A request's cookie is its index.
    pub requests: [Vec<Request>; 2],
    /// For each step that may end the connection, the `Meet` before it.
    pub hazards: Vec<usize>,
}

impl Link {
    /// The requests of `side` that use up a receive, with their cookies.
    pub fn messages(&self, side: usize) -> impl Iterator<Item = (usize, &Request)> {
        self.requests[side].iter().enumerate().filter(|(_, request)| request.kind.takes_receive())
    }
}

/// Memory that its owner's peer reaches over one link.
pub(super) struct Area {
    pub owner: usize,
    pub link: usize,
    pub heap: bool,
    pub by_window: bool,
    pub len: usize,
    pub slots: Vec<Slot>,
}

/// A range of an area, which requests use as a whole.
pub(super) struct Slot {
    pub offset: usize,
    pub len: usize,
    pub initial: Content,
    /// The cookie of each request that changes it, and what that leaves.
    pub changes: Vec<(usize, Content)>,
}

impl Slot {
    /// What it holds once the first `count` requests have been carried out.
    pub fn after(&self, count: usize) -> &Content {
        self.changes.iter().rfind(|(cookie, _)| *cookie < count).map_or(&self.initial, |(_, content)| content)
    }
}

/// Bytes, all under 0x80, so that none can be taken for a filler.
#[derive(Clone, Copy, Debug)]
pub(super) enum Content {
    /// Random bytes, from this place in a table of them.
    Noise(u16),
    Word([u8; 8]),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub area: usize,
    pub slot: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub kind: Kind,
    pub local: Local,
    pub flags: PostFlags,
    /// What it carries, or must bring back.
    pub content: Content,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Send,
    Invalidate(usize),
    Write(Place),
    WriteImmediate(Place, u32),
    Read(Place),
    FetchAdd(Place, u64),
    CompareSwap(Place, u64, u64),
    /// Binds a window to the first area: a new one, or the one that the second area had.
    Bind(usize, Option<usize>),
    Unbind(usize),
}

impl Kind {
    pub fn op(self) -> Op {
        match self {
            Self::Send | Self::Invalidate(_) => Op::Send,
            Self::Write(_) => Op::Write,
            Self::WriteImmediate(..) => Op::WriteWithImmediate,
            Self::Read(_) => Op::Read,
            Self::FetchAdd(..) => Op::FetchAdd,
            Self::CompareSwap(..) => Op::CompareSwap,
            Self::Bind(..) | Self::Unbind(_) => Op::Bind,
        }
    }

    pub fn place(self) -> Option<Place> {
        match self {
            Self::Write(at) | Self::WriteImmediate(at, _) | Self::Read(at) => Some(at),
            Self::FetchAdd(at, _) | Self::CompareSwap(at, ..) => Some(at),
            _ => None,
        }
    }

    /// The peer's area whose key it needs.
    pub fn target(self) -> Option<usize> {
        if let Self::Invalidate(area) = self { Some(area) } else { self.place().map(|place| place.area) }
    }

    pub fn takes_receive(self) -> bool {
        matches!(self, Self::Send | Self::Invalidate(_) | Self::WriteImmediate(..))
    }

    /// Whether it fills its local memory.
    pub fn is_answered(self) -> bool {
        matches!(self, Self::Read(_) | Self::FetchAdd(..) | Self::CompareSwap(..))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Receive {
    /// It means nothing for a shared receive.
    pub link: usize,
    pub local: Local,
}

/// The local memory of a request or a receive.
#[derive(Clone, Copy, Debug)]
pub(super) struct Local {
    pub source: Source,
    pub len: usize,
    pub parts: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Pool,
    NewBuffer,
    /// The heap, under a registration that lasts as long as the process.
    Heap,
    /// The heap, under a registration of its own.
    NewRegion,
}

/// Posted work, by its link and cookie, or by its cookie alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Posted {
    Request(usize, usize),
    Receive(usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    /// Both sides take this one. The first to come makes no library call until the other has come too.
    Meet,
    Post(Posted),
    /// Polls until the queues have been empty this many times.
    Poll(u32),
    /// Waits for one event, for at most this many microseconds.
    Wait(u64),
    /// Takes events until the side's requests are over.
    AwaitRequests(Manner),
    /// Takes events until each link has brought this many messages, or has ended.
    AwaitMessages([usize; MAX_LINKS], Manner),
    /// Takes events until every link has ended.
    AwaitEnd(Manner),
    /// Frees an area's window, or its region if it has none.
    Free(usize),
    /// The same by dropping it.
    Drop(usize),
    /// Frees the region of work that may still be posted.
    FreeLocal(Posted),
    Disconnect(usize, Close),
    /// Has the kernel stop this side, this many nanoseconds into its next post or poll.
    StopIn(u32),
    AwaitPeerStopped,
    ResumePeer,
    KillPeer,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Manner {
    Polling,
    PollingMany,
    Waiting,
}

impl fmt::Display for Local {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} B in {} of {:?}", self.len, self.parts, self.source)
    }
}

impl Schedule {
    fn describe(&self, f: &mut fmt::Formatter<'_>, side: usize, step: Step) -> fmt::Result {
        let name = SIDES[side];
        match step {
            Step::Meet => write!(f, "-- meet"),
            Step::Post(Posted::Request(link, cookie)) => {
                let Request { kind, local, flags, .. } = self.links[link].requests[side][cookie];
                write!(f, "{name}: link {link} request {cookie}: {kind:?}")?;
                if kind.op() != Op::Bind {
                    write!(f, ", {local}")?;
                }
                flags.iter_names().try_for_each(|(flag, _)| write!(f, ", {flag}"))
            }
            Step::Post(Posted::Receive(cookie)) => {
                let Receive { link, local } = self.receives[side][cookie];
                match self.queues[side] {
                    Queues::Shared => write!(f, "{name}: shared receive {cookie}: {local}"),
                    _ => write!(f, "{name}: link {link} receive {cookie}: {local}"),
                }
            }
            step => write!(f, "{name}: {step:?}"),
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { on_ring, queues, max_reads, .. } = self;
        write!(f, "  {} connects {} link(s); queues {queues:?}; ", SIDES[self.active], self.links.len())?;
        writeln!(f, "{max_reads} reads in flight; UDAPL_SHM_COPY=ring in {:?}", &SIDES[..*on_ring])?;
        for (index, Area { owner, link, heap, by_window, len, .. }) in self.areas.iter().enumerate() {
            let memory = if *heap { "heap" } else { "library memory" };
            let key = if *by_window { "a window" } else { "its own key" };
            writeln!(f, "  area {index}: {len} B of {}'s {memory}, through {key} on link {link}", SIDES[*owner])?;
        }
        self.steps.iter().enumerate().try_for_each(|(index, (side, step))| {
            write!(f, "  {index:3} ")?;
            self.describe(f, *side, *step)?;
            writeln!(f)
        })
    }
}
