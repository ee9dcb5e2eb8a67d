//! What an agent knows of another from its metadata.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use locks::Mutex;
use udapl::bulk::Descriptor;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::address_map::{AddressMap, Extent};
use super::error::{Result, Status};
use super::link::Link;

/// A region, as its owner's peers know it.
#[derive(Clone, Copy)]
pub struct Lent {
    pub extent: Extent,
    pub descriptor: Descriptor,
    /// The version of its owner's regions that first had it.
    pub version: u64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Record {
    device: U64,
    address: U64,
    version: U64,
    descriptor: [u8; Descriptor::ENCODED_LEN],
}

/// The part of the metadata that lists regions. A complete one has all that its owner had at that version.
pub struct Snapshot {
    pub version: u64,
    pub is_complete: bool,
    pub regions: Vec<Lent>,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    version: U64,
    count: U64,
    is_complete: u8,
}

impl Snapshot {
    pub fn encode(&self) -> Vec<u8> {
        let count = self.regions.len() as u64;
        let header = Header { version: self.version.into(), count: count.into(), is_complete: self.is_complete.into() };
        let record = |Lent { extent, descriptor, version }: &Lent| Record {
            device: extent.device.into(),
            address: (extent.address as u64).into(),
            version: (*version).into(),
            descriptor: descriptor.to_bytes(),
        };
        let records: Vec<_> = self.regions.iter().map(record).collect();
        [header.as_bytes(), records.as_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let damaged = || Status::Mismatch.because("the metadata's list of regions is cut short or damaged");
        let (header, rest) = Header::read_from_prefix(bytes).map_err(|_| damaged())?;
        let records =
            <[Record]>::ref_from_bytes_with_elems(rest, header.count.get() as usize).map_err(|_| damaged())?;
        let lent = |record: &Record| {
            let descriptor = Descriptor::from_bytes(&record.descriptor).ok()?;
            let (address, len) = (record.address.get() as usize, descriptor.size());
            address.checked_add(len)?;
            let extent = Extent { device: record.device.get(), address, len };
            Some(Lent { extent, descriptor, version: record.version.get() })
        };
        let regions = records.iter().map(lent).collect::<Option<_>>().ok_or_else(damaged)?;
        Ok(Self { version: header.version.get(), is_complete: header.is_complete != 0, regions })
    }
}

#[derive(Default)]
pub struct Known {
    pub regions: AddressMap<Lent>,
    /// That of the newest complete snapshot. Any older region that it lacks has been deregistered.
    complete_version: u64,
}

impl Known {
    /// Snapshots may come in any order.
    pub fn load(&mut self, snapshot: Snapshot) {
        let settled = self.complete_version;
        let replaces_older = snapshot.is_complete && snapshot.version >= settled;
        if replaces_older {
            self.regions.retain(|lent| lent.version > snapshot.version);
            self.complete_version = snapshot.version;
        }
        for lent in snapshot.regions.into_iter().filter(|lent| replaces_older || lent.version > settled) {
            if self.regions.get(lent.extent).is_none_or(|known| known.version < lent.version) {
                self.regions.insert(lent.extent, lent);
            }
        }
    }
}

/// An agent, from when its metadata is loaded until that is removed. Loading it again makes another of these.
pub struct Remote {
    pub name: String,
    pub link: Arc<Link>,
    pub known: Mutex<Known>,
    pub is_removed: AtomicBool,
}

impl Remote {
    pub fn new(name: &str, link: Arc<Link>) -> Arc<Self> {
        Arc::new(Self { name: name.into(), link, known: Mutex::default(), is_removed: false.into() })
    }

    #[inline]
    pub fn check_loaded(&self) -> Result<()> {
        if !self.is_removed.load(Relaxed) {
            return Ok(());
        }
        let why = format!("agent '{}' has been removed or has disconnected since the handle was made", self.name);
        Err(Status::NotFound.because(why))
    }
}
