//! Asking Linux what is mapped at an address of this process.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// One line of `/proc/self/maps`.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Area {
    pub addresses: Range<usize>,
    pub is_shared: bool,
    /// The place of its first byte in its file.
    pub offset: u64,
    /// It is 0 if there is no file.
    pub inode: u64,
    /// That of a file which has no name ends in ` (deleted)`.
    pub path: PathBuf,
}

/// `struct procmap_query` of `linux/fs.h`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    query_flags: u64,
    query_addr: u64,
    vma_start: u64,
    vma_end: u64,
    vma_flags: u64,
    vma_page_size: u64,
    vma_offset: u64,
    inode: u64,
    dev_major: u32,
    dev_minor: u32,
    vma_name_size: u32,
    build_id_size: u32,
    vma_name_addr: u64,
    build_id_addr: u64,
}

const PROCMAP_QUERY: libc::Ioctl = libc::_IOWR::<Query>(b'f' as u32, 17);
const PROCMAP_QUERY_VMA_SHARED: u64 = 8;

impl Area {
    pub fn at(address: usize) -> io::Result<Self> {
        let maps = File::open("/proc/self/maps")?;
        Self::query(&maps, address).map_or_else(|| Self::search(&maps, address), Ok)
    }

    /// Linux has had this since 6.11.
    fn query(maps: &File, address: usize) -> Option<Self> {
        let mut name = [0u8; libc::PATH_MAX as usize];
        let mut query = Query { size: size_of::<Query>() as u64, query_addr: address as u64, ..Query::default() };
        (query.vma_name_addr, query.vma_name_size) = (name.as_mut_ptr().expose_provenance() as u64, name.len() as u32);
        // SAFETY: the call writes only to the query, and to as much of the name as that allows.
        if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &mut query) } != 0 {
            return None;
        }
        Some(Self {
            addresses: query.vma_start as usize..query.vma_end as usize,
            is_shared: query.vma_flags & PROCMAP_QUERY_VMA_SHARED != 0,
            offset: query.vma_offset,
            inode: query.inode,
            path: OsStr::from_bytes(name.get(..query.vma_name_size.saturating_sub(1) as usize)?).into(),
        })
    }

    fn search(maps: &File, address: usize) -> io::Result<Self> {
        for line in BufReader::new(maps).split(b'\n') {
            if let Some(area) = Self::parse(&line?).filter(|area| area.addresses.contains(&address)) {
                return Ok(area);
            }
        }
        Err(io::Error::other("nothing is mapped there"))
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut next = || std::str::from_utf8(fields.next()?).ok();
        let ((start, end), rights, offset, _device, inode) =
            (next()?.split_once('-')?, next()?, next()?, next()?, next()?);
        Some(Self {
            addresses: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            is_shared: rights.ends_with('s'),
            offset: u64::from_str_radix(offset, 16).ok()?,
            inode: inode.parse().ok()?,
            path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
        })
    }
}

#[test]
fn an_older_kernels_list_gives_the_same_area() {
    let program = std::env::current_exe().unwrap();
    let mapping =
        memmap2::MmapOptions::new().offset(1 << 16).map_raw_read_only(&File::open(&program).unwrap()).unwrap();
    let address = mapping.as_ptr().addr() + 5;
    let found = Area::search(&File::open("/proc/self/maps").unwrap(), address).unwrap();
    assert_eq!((found.is_shared, found.offset, &found.path), (true, 1 << 16, &program));
    assert_eq!(found, Area::at(address).unwrap());
}
