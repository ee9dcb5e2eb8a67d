//! Proof that a process id names the peer.
//!
//! The id comes from the kernel, but sandboxes have given the wrong one, and it passes to another program when the peer
//! exits or calls `exec`. Forked twins have their memory at the same addresses, so a copy to the wrong one would succeed.
//!
//! So each adapter keeps a random token in a page that lies at a random address, and that no child inherits. A peer reads
//! the token before it trusts the id. Each of its copy calls then begins with a spare byte of that page, and so fails in
//! any other address space before it has copied anything.

use std::ffi::c_void;
use std::ptr;

use dat_core::provider::fork::Process;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

/// The token, and then the spare byte.
const LEN: usize = size_of::<u64>() + 1;
/// No system has larger pages.
const ALIGNMENT: usize = 1 << 16;

/// What a handshake says of the page. The default is that of an adapter that has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Identity {
    address: u64,
    token: u64,
}

impl Identity {
    pub const ENCODED_LEN: usize = 16;

    pub fn encode(self) -> [u8; Self::ENCODED_LEN] {
        (u128::from(self.token) << 64 | u128::from(self.address)).to_le_bytes()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let both = u128::from_le_bytes(bytes.try_into().ok()?);
        Some(Self { address: both as u64, token: (both >> 64) as u64 })
    }

    /// The address of the byte that each copy call reads or writes first.
    pub fn spare_byte(self) -> u64 {
        self.address.wrapping_add(size_of::<u64>() as u64)
    }

    /// Whether a copy call to `process` is allowed, and finds the token.
    pub fn is_found_in(self, process: libc::pid_t) -> bool {
        let mut token = !self.token;
        let vector = |start: *mut u64| libc::iovec { iov_base: start.cast(), iov_len: size_of::<u64>() };
        let (local, remote) = (vector(&raw mut token), vector(ptr::without_provenance_mut(self.address as usize)));
        // SAFETY: the only local memory named is `token`.
        let copied = unsafe { libc::process_vm_readv(process, &local, 1, &remote, 1, 0) };
        copied == size_of::<u64>() as isize && token == self.token
    }
}

pub struct IdentityPage {
    identity: Identity,
    process: Process,
}

/// An address far below the stack, in the part of the address space that programs leave empty.
fn random_address() -> Option<*mut c_void> {
    let on_stack = 0u8;
    let quarter = ptr::from_ref(&on_stack).addr() / 4;
    let address = quarter + (getrandom::u64().ok()? as usize).checked_rem(quarter)?;
    Some(ptr::without_provenance_mut(address - address % ALIGNMENT))
}

impl IdentityPage {
    /// Without one, peers make no copy calls to this process.
    pub fn new() -> Option<Self> {
        let (hint, token) = (random_address()?, getrandom::u64().ok()?);
        // SAFETY: the address is only a hint, so no existing memory is replaced.
        let start = unsafe { mmap_anonymous(hint, LEN, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) }.ok()?;
        let identity = Identity { address: start.expose_provenance() as u64, token };
        let page = Self { identity, process: Process::current() };
        // SAFETY: this is the new mapping, which a child never uses. The token goes in only once no child can inherit it.
        unsafe {
            madvise(start, LEN, Advice::LinuxDontFork).ok()?;
            start.cast::<u64>().write_volatile(token);
        }
        Some(page)
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }
}

impl Drop for IdentityPage {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            // SAFETY: this is the mapping that `new` made, in the process that has it, and nothing refers to it.
            let _ = unsafe { munmap(ptr::with_exposed_provenance_mut(self.identity.address as usize), LEN) };
        }
    }
}
