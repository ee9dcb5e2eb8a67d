//! The buffers for one direction's frames. The large ones exist only while they are in use, so an idle connection is cheap.

use dat_core::{Buffer, Pool, Zone};

use super::frame::{LARGE, RECEIVES, SMALL, TRAILER_LEN, resize};

/// The buffers of each size that only frames get, so that a program which keeps all it can take stops nothing.
const KEPT_FOR_FRAMES: usize = 4;

pub(crate) struct Pools {
    small: Pool,
    large: Option<Pool>,
    large_count: usize,
    /// Whether a large buffer was asked for since the last [`trim`](Self::trim), and whether allocating them has failed.
    is_wanted: bool,
    is_refused: bool,
}

impl Pools {
    pub fn new(zone: &Zone, large_count: usize) -> dat_core::Result<Self> {
        let small = zone.pool(RECEIVES as usize + KEPT_FOR_FRAMES, SMALL + TRAILER_LEN)?;
        Ok(Self { small, large: None, large_count, is_wanted: false, is_refused: false })
    }

    pub fn has_large(&self) -> bool {
        self.large.is_some()
    }

    pub fn want(&mut self, len: usize) {
        self.is_wanted |= len > SMALL;
    }

    /// The count and the length of the large buffers, if they should be allocated now.
    pub fn missing(&self) -> Option<(usize, usize)> {
        (self.is_wanted && !self.is_refused && !self.has_large()).then_some((self.large_count, LARGE + TRAILER_LEN))
    }

    /// With no pool, as under a limit on locked memory, all travels in small frames.
    pub fn supply(&mut self, large: Option<Pool>) {
        self.is_refused = large.is_none();
        self.large = large;
    }

    /// An empty buffer for a frame of `len` bytes.
    pub fn take(&mut self, len: usize) -> Option<Buffer> {
        self.take_leaving(len, 0)
    }

    /// The same for the program's bytes, which may stay in it for long.
    pub fn take_spare(&mut self, len: usize) -> Option<Buffer> {
        self.take_leaving(len, KEPT_FOR_FRAMES)
    }

    fn take_leaving(&mut self, len: usize, left: usize) -> Option<Buffer> {
        self.want(len);
        let pool = if len <= SMALL { Some(&self.small) } else { self.large.as_ref().filter(|_| len <= LARGE) }?;
        let mut buffer = (left == 0 || pool.available() > left).then(|| pool.take())??;
        resize(&mut buffer, 0);
        Some(buffer)
    }

    /// Gives up the large buffers if none has been used since the last call.
    pub fn trim(&mut self) -> Option<Pool> {
        let was_wanted = std::mem::take(&mut self.is_wanted);
        self.is_refused = false;
        self.large.take_if(|pool| !was_wanted && pool.available() == self.large_count)
    }

    pub fn needs_trimming(&self) -> bool {
        self.has_large() || self.is_refused
    }
}
