//! A library's C calls, through one of the shared objects that `channels/` builds.

use std::ffi::{CString, c_char, c_int};
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::Result;

use super::{Channel, Setup, heap_slots};

/// `struct channel` in `channels/channel.h`.
#[repr(C)]
struct Shared {
    variant: *const c_char,
    size: usize,
    stride: usize,
    slots: usize,
    control: c_int,
    is_client: c_int,
    outgoing: *mut u8,
    incoming: *mut u8,
    is_sent: *mut u8,
    has_arrived: *mut u8,
}

pub struct Library {
    shared: Shared,
    send: unsafe extern "C" fn(usize),
    receive: unsafe extern "C" fn(usize),
    poll: unsafe extern "C" fn(),
    close: unsafe extern "C" fn(),
}

impl Library {
    pub(super) fn open(path: &Path, variant: &str, setup: &Setup) -> Result<Self> {
        let [outgoing, incoming] = [(); 2].map(|()| heap_slots(setup.stride(), setup.slots).as_mut_ptr());
        let [is_sent, has_arrived] = [1, 0].map(|first| vec![first; setup.slots].leak().as_mut_ptr());
        let mut shared = Shared {
            variant: CString::new(variant)?.into_raw(),
            size: setup.size,
            stride: setup.stride(),
            slots: setup.slots,
            control: setup.control.as_raw_fd(),
            is_client: setup.is_client.into(),
            outgoing,
            incoming,
            is_sent,
            has_arrived,
        };
        // SAFETY: the object implements `channel.h`, and it and all that `shared` points to last as long as the process.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(path)?));
            library.get::<unsafe extern "C" fn(*mut Shared)>(b"channel_open")?(&mut shared);
            Ok(Self {
                shared,
                send: *library.get(b"channel_send")?,
                receive: *library.get(b"channel_receive")?,
                poll: *library.get(b"channel_poll")?,
                close: *library.get(b"channel_close")?,
            })
        }
    }

    /// The slot's bytes, if its flag is set.
    #[inline(always)]
    fn if_set(&mut self, flags: *mut u8, slots: *mut u8, slot: usize) -> Option<&mut [u8]> {
        let Shared { size, stride, .. } = self.shared;
        assert!(slot < self.shared.slots);
        // SAFETY: both arrays have this slot, and the library leaves a slot alone while its flag is set.
        unsafe { (*flags.add(slot) != 0).then(|| std::slice::from_raw_parts_mut(slots.add(slot * stride), size)) }
    }

    #[inline(always)]
    fn post(&mut self, flags: *mut u8, call: unsafe extern "C" fn(usize), slot: usize) -> Result<()> {
        assert!(slot < self.shared.slots);
        // SAFETY: the array has this slot, and the channel is open.
        unsafe {
            *flags.add(slot) = 0;
            call(slot);
        }
        Ok(())
    }
}

impl Channel for Library {
    #[inline(always)]
    fn outgoing(&mut self, slot: usize) -> Option<&mut [u8]> {
        self.if_set(self.shared.is_sent, self.shared.outgoing, slot)
    }

    #[inline(always)]
    fn send(&mut self, slot: usize) -> Result<()> {
        self.post(self.shared.is_sent, self.send, slot)
    }

    #[inline(always)]
    fn incoming(&mut self, slot: usize) -> Option<&[u8]> {
        self.if_set(self.shared.has_arrived, self.shared.incoming, slot).map(|bytes| &*bytes)
    }

    #[inline(always)]
    fn receive(&mut self, slot: usize) -> Result<()> {
        self.post(self.shared.has_arrived, self.receive, slot)
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<()> {
        // SAFETY: the channel is open.
        unsafe { (self.poll)() };
        Ok(())
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the channel is open, and is not used again.
        unsafe { (self.close)() };
    }
}
