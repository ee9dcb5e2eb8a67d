//! Zones, and the kinds of registered memory.

mod block;
mod buffer;
mod exposed;
mod region;
mod remote;
mod window;
mod zone;

pub use buffer::{Buffer, Buffers, Pool};
pub use exposed::Exposed;
pub use region::{Access, DeviceRange, Region};
pub use remote::RemoteMemory;
pub use window::{Binding, Window};
pub(crate) use window::{Connection, PendingBind};
pub use zone::Zone;
pub(crate) use zone::ZoneCore;
