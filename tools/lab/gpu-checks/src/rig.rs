//! Two agents that are connected, and their memory.

use std::fmt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use udapl::Access;
use udapl::bulk::{Agent, Batch, Descriptor, Listener, Loan, Memory, Options, Peer, Strided, Transport};

use crate::program::{self, Context};

/// It only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const BOTH_RIGHTS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    By(Transport),
    ToSelf,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::By(transport) = self { transport.fmt(f) } else { f.write_str("self") }
    }
}

/// A GPU's ordinal, or else the host.
pub type Place = Option<usize>;

pub struct Rig {
    pub route: Route,
    /// The side that runs batches, and its peer.
    pub agent: Agent,
    pub peer: Peer,
    /// The side that lends, and its peer.
    pub owner: Agent,
    pub borrower: Peer,
    _listener: Option<Listener>,
}

impl Rig {
    pub fn new(route: Route) -> Self {
        WARNINGS.lock().unwrap().clear();
        let Route::By(transport) = route else {
            let agent = Agent::new(Options::default()).unwrap();
            let peer = agent.connect_to_self().unwrap();
            return Self { route, owner: agent.clone(), agent, borrower: peer.clone(), peer, _listener: None };
        };
        Self::with(&[transport])
    }

    pub fn with(transports: &[Transport]) -> Self {
        let [agent, owner] = [0; 2].map(|_| Agent::new(Options::default().transports(transports.to_vec())).unwrap());
        let listener = owner.listen("0.0.0.0:0").wait().unwrap();
        let peer = agent.connect(format!("127.0.0.1:{}", listener.local_addr().port())).wait().unwrap();
        let borrower = listener.accept().wait().unwrap();
        Self { route: Route::By(transports[0]), agent, peer, owner, borrower, _listener: Some(listener) }
    }

    /// The lab is slow.
    pub fn scale(&self, usual: usize) -> usize {
        if self.route == Route::By(Transport::Rdma) && program::has_stand_in() { usual / 8 } else { usual }
    }

    /// A GPU whose copies every route needs.
    pub fn staged_gpu(&self) -> usize {
        if program::has_stand_in() { program::NO_GPUDIRECT } else { 0 }
    }

    /// Memory on both sides, of which the owner's is lent.
    pub fn pair(&self, (own, theirs): (Place, Place), len: usize) -> Pair {
        let (own, theirs) = (Buffer::new(&self.agent, own, len), Buffer::new(&self.owner, theirs, len));
        let loan = theirs.memory.lend(.., BOTH_RIGHTS).unwrap();
        Pair { own, descriptor: loan.descriptor(), loan, theirs }
    }

    pub fn run(&self, batch: &Batch) {
        self.peer.run(&batch.clone().timeout(PATIENCE)).wait().unwrap();
    }

    /// Moves new bytes each way, and checks all of the target as soon as each batch has ended.
    pub fn check_both_ways(&self, pair: &Pair, spans: &[Strided]) {
        for is_write in [true, false] {
            let (own, theirs) = (pair.own.scramble(), pair.theirs.scramble());
            let (source, mut expected, target) =
                if is_write { (own, theirs, &pair.theirs) } else { (theirs, own, &pair.own) };
            for (it, index) in spans.iter().flat_map(|it| (0..it.count).map(move |index| (it, index))) {
                let (local, remote) = (it.local + index * it.local_stride, it.remote + index * it.remote_stride);
                let (from, to) = if is_write { (local, remote) } else { (remote, local) };
                expected[to..][..it.len].copy_from_slice(&source[from..][..it.len]);
            }
            self.run(&pair.batch(is_write, spans));
            assert!(target.read() == expected, "a {} left other bytes", if is_write { "write" } else { "read" });
        }
    }

    /// The bytes that each side has staged.
    pub fn staged(&self) -> [u64; 2] {
        [&self.agent, &self.owner].map(|agent| agent.counters().bytes_staged)
    }
}

/// Registered memory, which the program reaches by its own calls.
pub struct Buffer {
    pub memory: Memory,
    context: Option<Context>,
}

impl Buffer {
    pub fn new(agent: &Agent, place: Place, len: usize) -> Self {
        match place {
            Some(gpu) => Self::on(Context::primary(gpu), agent.allocate_cuda(gpu, len).unwrap()),
            None => Self { memory: agent.register(vec![0; len]), context: None },
        }
    }

    pub fn on(context: Context, memory: Memory) -> Self {
        Self { memory, context: Some(context) }
    }

    pub fn address(&self) -> usize {
        self.memory.as_ptr().addr()
    }

    pub fn read(&self) -> Vec<u8> {
        self.context.map(|context| context.read(self.address(), self.memory.size())).unwrap_or_else(|| {
            let mut bytes = vec![0; self.memory.size()];
            self.memory.copy_to(0, &mut bytes).unwrap();
            bytes
        })
    }

    fn write(&self, bytes: &[u8]) {
        match self.context {
            Some(context) => context.write(self.address(), bytes),
            None => self.memory.copy_from(0, bytes).unwrap(),
        }
    }

    pub fn fill(&self, value: u8) {
        self.write(&vec![value; self.memory.size()]);
    }

    pub fn is_all(&self, value: u8) -> bool {
        self.read() == vec![value; self.memory.size()]
    }

    /// Gives it bytes that it has not had, and returns them.
    pub fn scramble(&self) -> Vec<u8> {
        thread_local!(static RANDOM: std::cell::RefCell<fastrand::Rng> = fastrand::Rng::with_seed(1).into());
        let mut bytes = vec![0; self.memory.size()];
        RANDOM.with_borrow_mut(|random| random.fill(&mut bytes));
        self.write(&bytes);
        bytes
    }
}

pub struct Pair {
    pub own: Buffer,
    pub loan: Loan,
    pub descriptor: Descriptor,
    pub theirs: Buffer,
}

impl Pair {
    pub fn batch(&self, is_write: bool, spans: &[Strided]) -> Batch {
        let mut builder = if is_write { Batch::writes() } else { Batch::reads() };
        builder.add(&self.own.memory, &self.descriptor, spans.iter().copied()).unwrap();
        builder.build().unwrap()
    }

    pub fn whole(&self, is_write: bool) -> Batch {
        self.batch(is_write, &[span(0, 0, self.own.memory.size())])
    }
}

pub fn span(local: usize, remote: usize, len: usize) -> Strided {
    udapl::bulk::Span { local, remote, len }.into()
}

/// Every page of `len` bytes, in another order on the owner's side.
pub fn pages(len: usize, page: usize) -> Vec<Strided> {
    (0..len / page).map(|index| span(index * page, len - (index + 1) * page, page)).collect()
}

pub fn await_that(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never came about that {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Gives a fault the time to show. A product that is right passes however long or short this is.
pub fn linger() {
    std::thread::sleep(Duration::from_millis(250));
}

/// Those since the rig was made.
pub fn warnings() -> Vec<String> {
    WARNINGS.lock().unwrap().clone()
}

pub fn keep_warnings() {
    struct Keeper;

    impl log::Log for Keeper {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }

        fn log(&self, record: &log::Record<'_>) {
            WARNINGS.lock().unwrap().push(record.args().to_string());
        }

        fn flush(&self) {}
    }

    log::set_logger(&Keeper).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
}
