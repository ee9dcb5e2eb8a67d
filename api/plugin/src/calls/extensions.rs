//! The InfiniBand extensions. Positions count the handle and the operation, as `dat_extension_op` has them.

use std::ffi::c_int;
use std::io::Write;
use std::ptr;

use dat_abi::*;
use dat_core::{DatagramPeer, Work};

use super::adapter::{ia_close_func, ia_open_func, ia_query_func};
use super::transfers::{post, remote_argument, segments};
use crate::arguments::{Output, input};
use crate::counters::{self, Reading};
use crate::failure::{Failure, Result};
use crate::handle::{Pinned, Ref};
use crate::objects::{Ep, Ia};

pub unsafe fn handle_extendedop_func(object: DAT_HANDLE, operation: c_int, mut list: va_list) -> Result {
    // SAFETY: the contract, and each operation takes the arguments that the header's macro for it passes.
    unsafe {
        match operation.cast_unsigned() {
            DAT_IB_FETCH_AND_ADD_OP => {
                let (ep, addend) = (Ref::<Ep>::get(object)?, list.next_u64());
                let (local, cookie) = (segments(&ep, 1, list.next_ptr(), 3)?, list.next_u64());
                post(
                    &ep,
                    &Work::FetchAdd(remote_argument(list.next_ptr(), 6)?, addend),
                    &local,
                    cookie,
                    list.next_u32(),
                )
            }
            DAT_IB_CMP_AND_SWAP_OP => {
                let (ep, expected, new) = (Ref::<Ep>::get(object)?, list.next_u64(), list.next_u64());
                let (local, cookie) = (segments(&ep, 1, list.next_ptr(), 4)?, list.next_u64());
                let at = remote_argument(list.next_ptr(), 7)?;
                post(&ep, &Work::CompareSwap { at, expected, new }, &local, cookie, list.next_u32())
            }
            DAT_IB_RDMA_WRITE_IMMED_OP => {
                let ep = Ref::<Ep>::get(object)?;
                let (local, cookie) =
                    (segments(&ep, list.next_u32().cast_signed(), list.next_ptr(), 3)?, list.next_u64());
                let work = Work::WriteWithImmediate(remote_argument(list.next_ptr(), 6)?, list.next_u32());
                post(&ep, &work, &local, cookie, list.next_u32())
            }
            DAT_IB_UD_SEND_OP => {
                let ep = Ref::<Ep>::get(object)?;
                let local = segments(&ep, list.next_u32().cast_signed(), list.next_ptr(), 3)?;
                post(&ep, &Work::SendTo(datagram_peer(list.next_ptr(), 5)?), &local, list.next_u64(), list.next_u32())
            }
            DAT_IB_UD_CM_FREE_OP => {
                let freed = Ref::<Ep>::get(object)?.details.lock().links.remove(&list.next_u64());
                freed.map(drop).ok_or_else(|| Failure::argument(3, "the endpoint has no such connection record"))
            }
            // Routes are shared among the address handles of a peer, and last until the adapter closes.
            DAT_IB_UD_AH_FREE_OP => Ref::<Ep>::get(object).and_then(|_| datagram_peer(list.next_ptr(), 3)).map(drop),
            DAT_IB_QUERY_COUNTERS_OP => {
                let (which, out) = (list.next_u32(), Output::<u64>::new(list.next_ptr(), 4)?);
                let Reading { values, .. } = counters::read(object, which, list.next_u32() != 0)?;
                ptr::copy_nonoverlapping(values.as_ptr().cast::<u8>(), out.as_ptr().cast(), size_of_val(&*values));
                Ok(())
            }
            DAT_IB_PRINT_COUNTERS_OP => counters::read(object, list.next_u32(), list.next_u32() != 0).map(print),
            // What is counted is always counted, and nothing is sampled.
            DAT_IB_START_COUNTERS_OP | DAT_IB_STOP_COUNTERS_OP => Ref::<Ia>::get(object).map(drop),
            DAT_IB_OPEN_QUERY_OP => open_query(object, list),
            DAT_IB_CLOSE_QUERY_OP => ia_close_func(object, DAT_CLOSE_ABRUPT_FLAG),
            _ => {
                Pinned::any(object)?;
                Err(Failure::new(
                    DAT_NOT_IMPLEMENTED,
                    DAT_NO_SUBTYPE,
                    format_args!("there is no operation {operation}"),
                ))
            }
        }
    }
}

#[inline(always)]
unsafe fn datagram_peer(handle: *const DAT_IB_ADDR_HANDLE, position: u32) -> Result<DatagramPeer> {
    // SAFETY: the contract.
    match unsafe { input(handle, position) }? {
        DAT_IB_ADDR_HANDLE { ah, .. } if ah.is_null() => {
            Err(Failure::argument(position, "the address handle is empty"))
        }
        DAT_IB_ADDR_HANDLE { ah, qpn, .. } => Ok(DatagramPeer { route: ah.addr() as u64, queue_pair: qpn }),
    }
}

/// A registry passes the adapter's name in place of a handle, having taken it off the list.
unsafe fn open_query(name: DAT_HANDLE, mut list: va_list) -> Result {
    let (mut async_evd, mut ia) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the contract, and the arguments are those that the header's macro passes.
    unsafe {
        let out = Output::new(list.next_ptr(), 4)?;
        ia_open_func(name.cast(), 1, &mut async_evd, &mut ia)?;
        let queried =
            ia_query_func(ia, ptr::null_mut(), list.next_u64(), list.next_ptr(), list.next_u64(), list.next_ptr());
        match queried {
            Ok(()) => out.set(ia),
            Err(_) => ia_close_func(ia, DAT_CLOSE_ABRUPT_FLAG)?,
        }
        queried
    }
}

/// Prints the counters that are not 0, or the only one asked for.
fn print(Reading { names, first, values }: Reading) {
    let shown = (first..).zip(&values).filter(|(_, value)| **value != 0 || values.len() == 1);
    let line = |(counter, value)| match name_of(names, counter) {
        Some(name) => format!("{} = {value}\n", name.to_string_lossy()),
        None => format!("counter {counter} = {value}\n"),
    };
    // As with `printf`, an output that is closed is the consumer's own affair.
    let _ = std::io::stdout().write_all(shown.map(line).collect::<String>().as_bytes());
}
