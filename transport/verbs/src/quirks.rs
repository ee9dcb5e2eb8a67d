//! Where Soft-RoCE departs from the verbs manual pages. Nothing else in this crate goes by a device's identity.

use std::sync::Once;

use ibverbs_sys::{ibv_device_attr, ibv_wc_flags};

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

/// The kernel's flag for an invalidation, which is not the one in the library's header.
pub(crate) const KERNEL_WC_WITH_INV: ibv_wc_flags = ibv_wc_flags(1 << 2);

/// All are false for a device that keeps to the manual pages.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Quirks {
    /// Stands for a vendor's number that names nobody.
    pub vendor: Option<&'static str>,
    /// It marks an invalidating message with [`KERNEL_WC_WITH_INV`].
    pub passes_kernel_flags: bool,
    /// It takes a retry count of 7 to mean no limit, and its acknowledgement timer is exact.
    pub has_software_timers: bool,
    /// It raises no event when its device is deleted, and waits for its users to leave. So they must look.
    pub hides_removal: bool,
    /// It never raises Last WQE Reached.
    pub hides_last_wqe: bool,
    /// It checks an access against a window's region, not the window. So each binding needs a region of its own size.
    pub ignores_window_bounds: bool,
    /// It can queue a request and then fail to tell the kernel, as it does once the process has changed its user.
    pub queues_refused_posts: bool,
    /// The processor places its packets in order, though its library does not say so.
    pub hides_ordered_writes: bool,
    /// When it resends a fenced request, it waits for the reads that were posted after it too, and so for ever. No verb
    /// can restart it, so the consumer is only warned.
    pub fences_later_reads: bool,
}

impl Quirks {
    pub fn of(device: &ibv_device_attr) -> Self {
        if device.vendor_id != SOFT_ROCE_VENDOR {
            return Self::default();
        }
        Self {
            vendor: Some("Soft-RoCE"),
            passes_kernel_flags: true,
            has_software_timers: true,
            hides_removal: true,
            hides_last_wqe: true,
            ignores_window_bounds: true,
            queues_refused_posts: true,
            hides_ordered_writes: true,
            fences_later_reads: true,
        }
    }

    /// Called for each fenced request.
    #[cold]
    pub fn warn_of_fence(&self) {
        static WARNING: Once = Once::new();
        if self.fences_later_reads {
            WARNING.call_once(|| {
                log::warn!(
                    "Soft-RoCE stalls a connection for good if it must resend a fenced request that is a read, or has \
                     one behind it; wait for the earlier reads' completions instead of using a fence"
                );
            });
        }
    }
}
