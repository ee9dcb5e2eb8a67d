//! Protection zones.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use locks::Mutex;

use super::block::SizeClasses;
use super::window::WindowCore;
use crate::object::{Handle, Header, Object, identity};
use crate::{Adapter, ObjectKind, Result, provider};

/// A scope for memory: an endpoint, and its peer, reach only memory of the endpoint's zone.
#[derive(Clone)]
#[doc(alias = "PZ")]
pub struct Zone(pub(crate) Handle<ZoneCore>);
identity!(Zone);

pub(crate) struct ZoneCore {
    pub header: Header,
    provider: Mutex<Option<Arc<dyn provider::Zone>>>,
    /// Bound windows by key, for sends that invalidate.
    pub(super) windows: Mutex<HashMap<u32, Weak<WindowCore>>>,
    pub(super) size_classes: SizeClasses,
}

impl Adapter {
    /// Makes a protection zone.
    pub fn create_zone(&self) -> Result<Zone> {
        let provider = Mutex::new(Some(self.0.provider()?.create_zone()?));
        let header = Header::new(ObjectKind::Zone, &self.0);
        let (windows, size_classes) = Default::default();
        Handle::adopt(Arc::new(ZoneCore { header, provider, windows, size_classes })).map(Zone)
    }
}

impl Zone {
    /// Ends it now, unless an endpoint, a shared receive queue, a window or memory uses it.
    pub fn free(&self) -> Result<()> {
        self.0.free()
    }
}

impl ZoneCore {
    pub fn provider(&self) -> Result<Arc<dyn provider::Zone>> {
        self.provider.lock().clone().ok_or_else(|| self.header.freed())
    }

    /// A peer revoked the window with this key.
    pub fn invalidated(&self, key: u32) {
        let window = self.windows.lock().get(&key).and_then(Weak::upgrade);
        if let Some(window) = window {
            window.invalidated(key);
        }
    }
}

impl Object for ZoneCore {
    fn header(&self) -> &Header {
        &self.header
    }

    fn destroy(&self) {
        self.provider.lock().take();
    }
}
