//! Memory that is a GPU's. The processor never touches it: a card reaches it directly, or else the GPU copies it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use dat_core::Access;
use dat_core::raw::{DeviceRange, Region};
use gpu::{Copying, Direction, Gpu};

use super::{Memory, MemoryCore, Owner, Source};
use crate::agent::AgentCore;
use crate::device::Device;
use crate::{Error, Result, Transport};

pub(super) struct OnGpu {
    pub gpu: Arc<dyn Gpu>,
    /// The devices that are further from it than others. A bridge between processors passes a card's reads of a GPU slowly, if
    /// at all, so these stage.
    far_cards: Vec<String>,
}

/// Whether a card reaches a GPU's memory, from [`Memory::card_access`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CardAccess {
    /// The card's device, such as `mlx5_0`.
    pub card: String,
    /// Why it has refused the memory, if it has.
    pub refusal: Option<Error>,
}

#[cfg(unix)]
fn descriptor_of(file: &std::fs::File) -> i32 {
    std::os::fd::AsRawFd::as_raw_fd(file)
}

#[cfg(not(unix))]
fn descriptor_of(_: &std::fs::File) -> i32 {
    -1
}

impl OnGpu {
    pub fn is_near(&self, device: &Device) -> bool {
        device.transport == Transport::Rdma && !self.far_cards.contains(&device.adapter.attributes().device)
    }

    /// By dma-buf, or else by a peer-memory module.
    ///
    /// # Safety
    ///
    /// As for [`Zone::register_device`](dat_core::Zone::register_device).
    pub unsafe fn register(&self, device: &Device, addresses: Range<usize>, access: Access) -> Result<Region> {
        let export = self.gpu.export(addresses.clone())?;
        device.note_gpu(&self.gpu);
        let register = |dma_buf| {
            let range = DeviceRange { address: addresses.start as u64, len: addresses.len(), dma_buf };
            // SAFETY: the caller's promise.
            unsafe { device.zone.register_device(range, access) }.map_err(Error::from)
        };
        // The card keeps the dma-buf once its descriptor has been closed.
        let dma_buf = export.dma_buf.map_err(Error::from);
        dma_buf.and_then(|(file, offset)| register(Some((descriptor_of(&file), offset)))).or_else(|first| {
            export.peer_memory.map_err(Error::from).and_then(|()| register(None)).map_err(|second| {
                Error::io(io::ErrorKind::Unsupported, format_args!("by dma-buf, {first}; by peer memory, {second}"))
            })
        })
    }

    /// Copies between the GPU and the host, and waits for that.
    ///
    /// # Safety
    ///
    /// As for [`Gpu::copy`], during this call.
    pub unsafe fn copy(&self, copy: Copying, direction: Direction) -> Result<()> {
        if copy.len > 0 {
            // SAFETY: the caller's promise.
            unsafe { self.gpu.copy(&[copy], direction) }?.wait()?;
        }
        Ok(())
    }
}

impl Memory {
    /// # Safety
    ///
    /// As for [`Agent::register_gpu`](crate::Agent::register_gpu).
    pub(crate) unsafe fn of_gpu<T: Send + 'static>(
        agent: &Arc<AgentCore>,
        gpu::Bytes { gpu, address, len }: gpu::Bytes,
        is_writable: bool,
        owner: T,
    ) -> Result<Self> {
        agent.check_process()?;
        if address.checked_add(len).is_none() {
            return Err(Error::invalid(format_args!("{len} bytes at {address:#x} are not memory")));
        }
        agent.pools.gpu.start()?;
        let far_cards = agent.connector.cards_far_from(gpu.pci_address());
        let bytes = std::ptr::slice_from_raw_parts_mut(std::ptr::without_provenance_mut(address), len);
        let source = Source::Gpu(Arc::new(OnGpu { gpu, far_cards }));
        // SAFETY: the caller's promise, and the source keeps the processor away from the bytes.
        Ok(Self(Arc::new(unsafe { MemoryCore::new(agent, Owner::new(owner, |_| bytes), is_writable, source, None) })))
    }

    /// The GPU that has it, unless it is the host's.
    #[inline]
    pub fn gpu(&self) -> Option<&Arc<dyn Gpu>> {
        self.0.source.on_gpu().map(|it| &it.gpu)
    }

    /// Whether it is a GPU's that a device is known not to reach.
    #[inline]
    pub(crate) fn is_staged_on(&self, device: &Device) -> bool {
        self.0.local.is_staged_on(device)
    }

    /// [Pins](Self::pin) it, and tells of each card that was tried. For a GPU's memory, those are the nearest.
    pub fn card_access(&self) -> Result<Vec<CardAccess>> {
        let is_tried = |card: &Arc<Device>| self.0.source.on_gpu().is_none_or(|on_gpu| on_gpu.is_near(card));
        let access = |card: Arc<Device>| CardAccess {
            card: card.adapter.attributes().device.clone(),
            refusal: self.keys_on(&card).err(),
        };
        Ok(self.0.agent.cards()?.into_iter().filter(is_tried).map(access).collect())
    }
}
