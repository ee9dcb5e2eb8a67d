//! Lists of descriptors whose regions have been looked up.

use std::fmt::Display;
use std::sync::Arc;

use locks::Mutex;
use pyo3::prelude::*;
use udapl::bulk::Descriptor;

use super::address_map::Extent;
use super::agent::AgentState;
use super::arguments::rows;
use super::error::{Result, Status};
use super::regions::Region;
use super::remote::Remote;

/// Descriptors of one length, at even distances in one region.
struct Run<T> {
    /// The index of the first in the list.
    index: usize,
    address: usize,
    len: usize,
    stride: usize,
    count: usize,
    region_start: usize,
    region: T,
}

/// It keeps runs as they are, so its size does not grow with their counts.
pub struct List<T> {
    runs: Vec<Run<T>>,
    pub count: usize,
}

/// One descriptor of a list.
pub struct Entry<'a, T> {
    pub region: &'a T,
    pub address: usize,
    pub offset: usize,
    pub len: usize,
}

/// A table of descriptors, as `udapl.nixl` passes it.
#[derive(Clone, Copy)]
pub enum Table<'a> {
    /// Address, length and device.
    Plain(&'a [u8]),
    /// The same, then the stride and the count.
    Strided(&'a [u8]),
}

impl<T: Clone> List<T> {
    /// `find` gives a region that holds an extent.
    pub fn new(table: Table<'_>, owner: impl Display, find: impl Fn(&Extent) -> Option<(Extent, T)>) -> Result<Self> {
        let mut list = Self { runs: Vec::new(), count: 0 };
        let mut last: Option<Extent> = None;
        let mut add = |(row, [address, len, device, stride, count]): (usize, [u64; 5])| {
            let [address, len, stride, count] = [address, len, stride, count].map(|word| word as usize);
            let reach = stride.checked_mul(count - 1).and_then(|distance| distance.checked_add(len));
            let hull = Extent { device, address, len: reach.unwrap_or(usize::MAX) };
            let same = last.filter(|extent| extent.covers(&hull)).zip(list.runs.last_mut());
            let (extent, region) = match same {
                Some((extent, run)) => match count == 1 && run.extend(address, len) {
                    true => return list.count_in(1),
                    false => (extent, run.region.clone()),
                },
                None => find(&hull).ok_or_else(|| {
                    Status::NotFound.because(format_args!("descriptor {row}, the {hull}, lies in no region of {owner}"))
                })?,
            };
            last = Some(extent);
            list.runs.push(Run {
                index: list.count,
                address,
                len,
                stride,
                count,
                region_start: extent.address,
                region,
            });
            list.count_in(count)
        };
        match table {
            Table::Plain(table) => {
                rows(table)
                    .map(|[address, len, device]| [address, len, device, len, 1])
                    .enumerate()
                    .try_for_each(add)?;
            }
            Table::Strided(table) => {
                rows(table).enumerate().try_for_each(|(row, words @ [_, len, _, stride, count])| {
                    if len == 0 || count == 0 || stride < len {
                        let why = format!("row {row} needs a length and a count, and a stride of at least that length");
                        return Err(Status::NotFound.because(why));
                    }
                    add((row, words))
                })?
            }
        }
        if list.count == 0 { Err(Status::NotFound.because("the list has no descriptor")) } else { Ok(list) }
    }

    fn count_in(&mut self, count: usize) -> Result<()> {
        let total = self.count.checked_add(count).filter(|total| isize::try_from(*total).is_ok());
        self.count = total.ok_or_else(|| Status::InvalidParam.because("the list has 2⁶³ descriptors or more"))?;
        Ok(())
    }
}

impl<T> Run<T> {
    /// Adds a descriptor of its region, if that continues it.
    fn extend(&mut self, address: usize, len: usize) -> bool {
        let step = address.checked_sub(self.address + (self.count - 1) * self.stride);
        let Some(step) = step.filter(|step| len == self.len && (self.count == 1 || *step == self.stride)) else {
            return false;
        };
        self.stride = step;
        self.count += 1;
        true
    }

    #[inline]
    fn has(&self, index: usize) -> bool {
        index.wrapping_sub(self.index) < self.count
    }
}

impl<T> List<T> {
    /// `place` remembers a run, since an index is mostly in the same as the one before, or in the next.
    #[inline]
    pub fn get(&self, index: usize, place: &mut usize) -> Option<Entry<'_, T>> {
        if index >= self.count {
            return None;
        }
        if !self.runs[*place].has(index) {
            let is_next = self.runs.get(*place + 1).is_some_and(|run| run.has(index));
            *place = if is_next { *place + 1 } else { self.runs.partition_point(|run| run.index <= index) - 1 };
        }
        let run = &self.runs[*place];
        let address = run.address + (index - run.index) * run.stride;
        Some(Entry { region: &run.region, address, offset: address - run.region_start, len: run.len })
    }
}

pub enum Side {
    Local(List<Arc<Region>>),
    Remote(Arc<Remote>, List<Descriptor>),
}

/// A list that `prep_xfer_dlist` has prepared.
#[pyclass(frozen, name = "nixl_prepped_dlist_handle", module = "udapl.nixl._api")]
pub struct NixlList {
    pub agent: Arc<AgentState>,
    /// Absent once it has been released.
    side: Mutex<Option<Arc<Side>>>,
}

impl NixlList {
    pub fn new(agent: &Arc<AgentState>, side: Side) -> Self {
        Self { agent: agent.clone(), side: Mutex::new(Some(Arc::new(side))) }
    }

    pub fn side(&self) -> Result<Arc<Side>> {
        self.side.lock().clone().ok_or_else(|| Status::InvalidParam.because("the list has been released"))
    }
}

#[pymethods]
impl NixlList {
    /// Frees it. Transfers that were made from it are not affected.
    fn release(&self) {
        let _side = self.side.lock().take();
    }

    fn __repr__(&self) -> String {
        let is_released = if self.side.lock().is_none() { "True" } else { "False" };
        format!("nixl_prepped_dlist_handle({self:p}, released={is_released})")
    }
}
