//! A loan whose provider cannot revoke it, as shm cannot while a peer is frozen in a copy.

use std::sync::mpsc;

use udapl::Access;
use udapl::bulk::{Agent, Batch, ErrorKind, Options, Span};
use udapl::task::Node;

use crate::TIME_LIMIT;
use crate::stubborn::{self, Call};

/// Bytes that hang up a channel when they are freed.
struct Watched {
    bytes: [u8; 8],
    _alive: mpsc::Sender<()>,
}

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

#[test]
fn a_dropped_loan_keeps_its_memory_until_it_can_be_revoked() {
    let (adapter, controls) = stubborn::open("loans");
    let [owner, user] = [(); 2].map(|()| Agent::new(Options::default().nodes([Node::new(&adapter).unwrap()])).unwrap());
    let listener = owner.listen("127.0.0.1:0").wait().unwrap();
    let peer = user.connect(listener.local_addr()).wait().unwrap();
    let (alive, freed) = mpsc::channel();
    let memory = owner.register(Watched { bytes: [0; 8], _alive: alive });
    let loan = memory.lend(.., Access::REMOTE_WRITE).unwrap();
    let batch = Batch::write(&user.register(vec![1; 8]), &loan.descriptor(), [Span { local: 0, remote: 0, len: 8 }]);
    peer.run(&batch.unwrap()).wait().unwrap();

    controls.refuse(Call::RevokeRegion);
    assert_eq!(loan.revoke().unwrap_err().kind(), ErrorKind::Busy);
    drop(loan);
    assert_eq!(memory.slice(..).unwrap_err().kind(), ErrorKind::Busy);
    drop(memory);
    assert_eq!(freed.try_recv(), Err(mpsc::TryRecvError::Empty));
    controls.relent();
    assert_eq!(freed.recv_timeout(TIME_LIMIT), Err(mpsc::RecvTimeoutError::Disconnected));
}
