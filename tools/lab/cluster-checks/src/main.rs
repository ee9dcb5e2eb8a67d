//! Checks bulk transfers in a guest of the lab, under the card profile `cluster`. It takes the options of `cargo test`.

mod layer;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Trial};
use udapl::Access;
use udapl::bulk::{Agent, Batch, Listener, Loan, Memory, Options, Peer, Strided, Transport};

const MIB: usize = 1 << 20;
/// It only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(90);
const BOTH_RIGHTS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// An agent that runs batches, and the one that lends to it.
struct Sides {
    agent: Agent,
    owner: Agent,
    peer: Peer,
    _owners: (Listener, Peer),
}

impl Sides {
    fn connect(transports: &[Transport]) -> Self {
        let new_agent = || Agent::new(Options::default().transports(transports.to_vec())).unwrap();
        let (agent, owner) = (new_agent(), new_agent());
        let listener = owner.listen("0.0.0.0:0").wait().unwrap();
        let peer = agent.connect(format!("127.0.0.1:{}", listener.local_addr().port())).wait().unwrap();
        let back = listener.accept().wait().unwrap();
        Self { agent, owner, peer, _owners: (listener, back) }
    }

    fn by_rdma() -> Self {
        Self::connect(&[Transport::Rdma])
    }

    fn run(&self, direction: Direction, own: &Memory, loan: &Loan, spans: Strided) -> Result<(), udapl::bulk::Error> {
        let mut batch = if direction == Write { Batch::writes() } else { Batch::reads() };
        batch.add(own, &loan.descriptor(), [spans])?;
        self.peer.run(&batch.build()?.timeout(PATIENCE)).wait()
    }

    /// Moves new bytes, and compares all of the target as soon as the batch has ended.
    fn check(&self, direction: Direction, own: &Memory, (theirs, loan): (&Memory, &Loan), spans: Strided) {
        let (source, target) = if direction == Write { (own, theirs) } else { (theirs, own) };
        let mut sent = vec![0; source.size()];
        fastrand::fill(&mut sent);
        source.copy_from(0, &sent).unwrap();
        let mut expected = contents(target);
        for index in 0..spans.count {
            let (local, remote) =
                (spans.local + index * spans.local_stride, spans.remote + index * spans.remote_stride);
            let (from, to) = if direction == Write { (local, remote) } else { (remote, local) };
            expected[to..][..spans.len].copy_from_slice(&sent[from..][..spans.len]);
        }
        self.run(direction, own, loan, spans).unwrap();
        assert!(contents(target) == expected, "{direction:?} of {spans:?} left other bytes");
    }

    fn bytes_by(&self, transport: Transport) -> usize {
        self.peer.paths().iter().filter(|path| path.transport == transport).map(|path| path.bytes as usize).sum()
    }

    /// Zeros on each side, and a loan of the owner's.
    fn memories(&self, len: usize) -> (Memory, Memory, Loan) {
        let theirs = self.owner.register(vec![0; len]);
        let loan = theirs.lend(.., BOTH_RIGHTS).unwrap();
        (self.agent.register(vec![0; len]), theirs, loan)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Direction {
    Read,
    Write,
}
use Direction::{Read, Write};

fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.size()];
    memory.copy_to(0, &mut bytes).unwrap();
    bytes
}

fn span(local: usize, remote: usize, len: usize) -> Strided {
    udapl::bulk::Span { local, remote, len }.into()
}

/// What counts against the locked-memory limit.
fn pinned_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmPin:")?.strip_suffix("kB")).unwrap();
    kibibytes.trim().parse::<usize>().unwrap() << 10
}

fn a_write_that_has_succeeded_is_in_the_peers_memory() {
    let sides = Sides::by_rdma();
    let (own, theirs, loan) = sides.memories(2 * MIB);
    let pages = Strided { local: 0, remote: 4096, len: 4096, count: 200, local_stride: 4096, remote_stride: 8192 };
    let gathered = Strided { local: 0, remote: 0, len: 64, count: 1000, local_stride: 256, remote_stride: 64 };
    for spans in [span(1, 2, 8), span(0, 0, 4096), pages, gathered, span(0, 0, 2 * MIB)] {
        sides.check(Write, &own, (&theirs, &loan), spans);
    }
}

/// The profile's longest region is 4 MiB.
fn memory_that_is_longer_than_a_region_moves_by_rdma() {
    const LEN: usize = 9 * MIB + 5;
    let sides = Sides::by_rdma();
    let (own, theirs, loan) = sides.memories(LEN);
    let across_each_boundary =
        Strided { local: MIB - 7, remote: MIB - 900, len: 1000, count: 8, local_stride: MIB, remote_stride: MIB };
    let short = Strided { local: 0, remote: 3 * MIB, len: 512, count: 4000, local_stride: 512, remote_stride: 640 };
    for direction in [Read, Write] {
        for spans in [span(0, 3, LEN - 3), across_each_boundary, short] {
            sides.check(direction, &own, (&theirs, &loan), spans);
        }
    }
}

fn memory_is_pinned_at_its_first_use_and_released_with_its_loan() {
    const LEN: usize = 4 * MIB;
    let sides = Sides::by_rdma();
    let (own, theirs, first) = sides.memories(4096);
    sides.check(Read, &own, (&theirs, &first), span(0, 0, 4096));

    let before = pinned_bytes();
    let times_pinned = || (pinned_bytes() + LEN / 2 - before) / LEN;
    let (_unused, _theirs, loan) = sides.memories(LEN);
    assert_eq!(times_pinned(), 0);
    for direction in [Read, Write] {
        sides.run(direction, &own, &loan, span(0, 0, 4096)).unwrap();
        assert_eq!(times_pinned(), 1);
    }
    loan.revoke().unwrap();
    assert_eq!(times_pinned(), 0);
}

fn a_fork_copies_no_page_of_an_allocation() {
    let has_page_in_child = |memory: &Memory| {
        memory.pin().unwrap();
        let page = memory.as_ptr().expose_provenance().next_multiple_of(4096);
        let look = move || {
            let mut state = 0;
            // SAFETY: the call writes one byte for the one page, and is safe after a fork, as `_exit` is.
            unsafe {
                let code = libc::mincore(std::ptr::with_exposed_provenance_mut(page), 1, &mut state);
                libc::_exit(if code == 0 { i32::from(state & 1) } else { 2 })
            }
        };
        let mut child = Command::new("true");
        // SAFETY: `look` makes only those two calls.
        unsafe { child.pre_exec(look) }.status().unwrap().code()
    };
    let agent = Agent::new(Options::default()).unwrap();
    assert_eq!(has_page_in_child(&agent.register(vec![0; MIB])), Some(1));
    assert_eq!(has_page_in_child(&agent.allocate(MIB).unwrap()), Some(0));
}

fn only_bulk_memory_is_registered_for_relaxed_ordering() {
    let sides = Sides::by_rdma();
    let (own, _theirs, loan) = sides.memories(MIB);
    let before = layer::strictly_ordered_bytes();
    let strictly_ordered_mebibytes = || (layer::strictly_ordered_bytes() - before) as usize / MIB;
    own.pin().and(loan.pin()).unwrap();
    assert_eq!(strictly_ordered_mebibytes(), 0);
    // A program of the event API may spin on a write's last byte.
    let zone = udapl::open("openib:rxe0:1").unwrap().create_zone().unwrap();
    let _exposed = zone.expose(MIB, Access::REMOTE_WRITE).unwrap();
    assert_eq!(strictly_ordered_mebibytes(), 1);
}

fn a_busy_path_has_a_queue_pair_for_each_port_of_a_bond() {
    let (sides, start) = (Sides::by_rdma(), Instant::now());
    let (own, theirs, loan) = sides.memories(3 * MIB);
    while layer::queue_pairs_that_wrote(MIB as u64) < 2 {
        assert!(start.elapsed() < PATIENCE, "one queue pair has had all the work");
        sides.check(Write, &own, (&theirs, &loan), span(0, 0, 3 * MIB));
    }
}

fn a_file_that_a_card_cannot_write_goes_by_tcp_or_fails_with_that_cause() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(MIB as u64).unwrap();
    let whole = span(0, 0, MIB);

    let sides = Sides::connect(&[Transport::Rdma, Transport::Tcp]);
    let (own, theirs) = (sides.agent.register(vec![0; MIB]), sides.owner.map(&file, Access::LOCAL_WRITE).unwrap());
    sides.check(Write, &own, (&theirs, &theirs.lend(.., BOTH_RIGHTS).unwrap()), whole);
    assert_eq!([Transport::Rdma, Transport::Tcp].map(|transport| sides.bytes_by(transport)), [0, MIB]);
    sides.check(Read, &own, (&theirs, &theirs.lend(.., Access::REMOTE_READ).unwrap()), whole);
    assert_eq!([Transport::Rdma, Transport::Tcp].map(|transport| sides.bytes_by(transport)), [MIB, MIB]);

    let sides = Sides::by_rdma();
    let (own, _theirs, loan) = sides.memories(MIB);
    let [own_file, their_file] = [&sides.agent, &sides.owner].map(|it| it.map(&file, Access::LOCAL_WRITE).unwrap());
    let their_refusal = sides.run(Write, &own, &their_file.lend(.., BOTH_RIGHTS).unwrap(), whole);
    for refusal in [their_refusal, sides.run(Read, &own_file, &loan, whole)] {
        let cause = refusal.unwrap_err().to_string();
        assert!(cause.contains("a mapped file") && cause.contains("tmpfs"), "{cause}");
    }
    sides.run(Read, &own, &loan, whole).unwrap();
}

macro_rules! trials {
    ($($case:ident),* $(,)?) => {
        vec![$(Trial::test(stringify!($case), || {
            fastrand::seed(1);
            $case();
            Ok(())
        })),*]
    };
}

fn main() {
    let trials = trials![
        // These two count the whole process's pinned pages and busy queue pairs, so they come first.
        memory_is_pinned_at_its_first_use_and_released_with_its_loan,
        a_busy_path_has_a_queue_pair_for_each_port_of_a_bond,
        a_write_that_has_succeeded_is_in_the_peers_memory,
        memory_that_is_longer_than_a_region_moves_by_rdma,
        a_fork_copies_no_page_of_an_allocation,
        only_bulk_memory_is_registered_for_relaxed_ordering,
        a_file_that_a_card_cannot_write_goes_by_tcp_or_fails_with_that_cause,
    ];
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit();
}
