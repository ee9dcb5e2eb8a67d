//! What the tests of `udapl::task` share.

use std::pin::pin;
use std::task::{Context, Waker};

use udapl::task::{Connection, Node, Options, Transport, block_on};

/// Those that need no device, best first.
#[allow(dead_code, reason = "not every test connects by name")]
pub const TRANSPORTS: &[Transport] = if cfg!(windows) { &[Transport::Tcp] } else { &[Transport::Shm, Transport::Tcp] };

pub fn node(adapter: &str, options: Options) -> Node {
    Node::with_options(udapl::open(adapter).unwrap().create_zone().unwrap(), options)
}

/// Two ends, each with an adapter that nothing else holds.
pub fn pair_on(adapter: &str, options: Options) -> (Connection, Connection) {
    let (near, far) = (node(adapter, options.clone()), node(adapter, options));
    let acceptor = far.listen(None).unwrap();
    std::thread::scope(|scope| {
        let server = scope.spawn(|| block_on(acceptor.accept()).unwrap());
        (block_on(near.connect(far.address(), acceptor.qualifier())).unwrap(), server.join().unwrap())
    })
}

pub fn is_pending(future: impl Future) -> bool {
    pin!(future).poll(&mut Context::from_waker(Waker::noop())).is_pending()
}
