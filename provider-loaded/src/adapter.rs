//! Opening an adapter of a library.

use std::collections::BTreeMap;
use std::sync::Arc;

use dat_abi::*;
use dat_core::provider::{self, Cno, EpConfig, Host, Ia, ListenerSink, Poller, ProgressThread};
use dat_core::{Attributes, Error, OpenError, Result};

use crate::lanes::{self, Lanes};
use crate::library::Lease;
use crate::session::{OpenIa, Session, State};
use crate::table::Table;
use crate::{attributes, endpoint, events, listener, memory, queue};

const ASYNC_CAPACITY: DAT_COUNT = 1024;
/// The thread empties this EVD at once, so it holds only a burst.
const REQUEST_CAPACITY: u32 = 4096;

/// Opens an adapter of the provider library at `library`, a path or a name for `dlopen`.
///
/// The other arguments are those of its dat.conf entry. The library is initialised at the first open of each `name`,
/// finished after the last close, and unloaded when no name is open.
pub fn open(
    library: &str,
    name: &str,
    parameters: &str,
    thread_safe: bool,
    host: Host,
) -> Result<Box<dyn Ia>, OpenError> {
    let unusable = |why| OpenError::BadLibrary { library: library.into(), why };
    let lease = Lease::acquire(library, name, parameters, thread_safe)?;
    // SAFETY: the lease keeps the table valid.
    if let Some(call) = unsafe { missing_call(lease.table) } {
        return Err(unusable(format!("its table lacks `{call}`")));
    }
    let poller = Poller::new()?;
    let thread = poller.thread();
    let mut ia = OpenIa::new(lease, ASYNC_CAPACITY, thread.clone()).map_err(|failure| {
        if failure.kind() == DAT_INSUFFICIENT_RESOURCES {
            return failure.into();
        }
        Error::Provider(format!(
            "{library} cannot open `{name}` with the parameters `{parameters}`: {failure}; check them and the device, \
             or set DAPL_DBG_TYPE=0x3 for the library's log"
        ))
    })?;
    let attributes = attributes::query(&ia).map_err(unusable)?;
    ia.create_cno().map_err(Error::from)?;
    let capacity = REQUEST_CAPACITY.min(attributes.limits.max_events);
    let state = State {
        request_evd: lanes::create_evd(&ia, capacity, DAT_EVD_CR_FLAG).map_err(Error::from)?,
        connection_evds: Lanes::new(DAT_EVD_CONNECTION_FLAG, true),
        queues: BTreeMap::new(),
        endpoints: BTreeMap::new(),
        listeners: BTreeMap::new(),
        shared_queues: BTreeMap::new(),
        routes: Default::default(),
        ia,
    };
    let session = Session::new(attributes, host, state);
    let served = session.clone();
    poller.spawn("udapl-loaded", move |_| events::pass(&served))?;
    Ok(Box::new(Adapter { session, thread }))
}

/// The first function that every adapter needs and that the table leaves null.
///
/// # Safety
///
/// The table is valid.
unsafe fn missing_call(table: Table) -> Option<&'static str> {
    macro_rules! first_missing {
        ($($field:ident)*) => {
            // SAFETY: the caller's promise.
            [$(unsafe { (&raw const (*table.0).$field).read_unaligned() }.is_none().then_some(stringify!($field))),*].into_iter().flatten().next()
        };
    }
    first_missing!(
        ia_open_func ia_query_func ia_close_func cno_create_func cno_modify_agent_func cno_wait_func
        evd_create_func evd_modify_cno_func evd_enable_func evd_disable_func evd_dequeue_func evd_free_func
    )
}

struct Adapter {
    session: Arc<Session>,
    thread: ProgressThread,
}

// SAFETY: the standard makes a provider keep both promises, in these terms: a segment is its own until the completion
// or until `dat_ep_free` or `dat_srq_free` succeeds, and a peer's access ends when `dat_lmr_free` does. Each success
// here is the library's success, or follows its close of the whole adapter. A registration that would let a peer
// reach more than was asked for is refused.
unsafe impl Ia for Adapter {
    fn attributes(&self) -> Attributes {
        self.session.attributes.clone()
    }

    fn create_zone(&self) -> Result<Arc<dyn provider::Zone>> {
        memory::create_zone(&self.session)
    }

    fn create_evd(&self, capacity: u32, cno: Arc<dyn Cno>) -> Result<Option<Box<dyn provider::Evd>>> {
        queue::create(&self.session, capacity, cno).map(Some)
    }

    fn create_ep(&self, config: EpConfig<'_>) -> Result<(Arc<dyn provider::Ep>, Box<dyn provider::Qp>)> {
        endpoint::create(&self.session, config)
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn provider::Listener>> {
        listener::create(&self.session, qualifier, sink)
    }

    fn wake(&self) {
        self.thread.wake();
    }

    fn close(&self) {
        self.thread.stop();
        self.session.close();
    }
}
