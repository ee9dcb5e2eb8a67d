//! Loading a library that expects the registry's functions to be in scope.
//!
//! Providers call the registry without linking it. A Rust program exports no symbols, and a `libdat2` that was loaded
//! with `RTLD_LOCAL` shows none. So this writes, in memory, a shared object that defines those names as absolute
//! addresses and lists the provider as its one dependency. Loading that loads the provider, which then finds the
//! names in the scope that the two share. The object holds no code, so it suits any processor and needs no executable
//! mapping, and nothing enters the global scope.

use std::ffi::{CStr, c_void};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use dat_core::{Error, OpenError};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rustix::fs::{MemfdFlags, memfd_create};
use zerocopy::{Immutable, IntoBytes};

/// A name, and the function that it stands for.
pub type Export = (&'static CStr, *const c_void);

const SHN_ABS: u16 = 0xfff1;
const GLOBAL_FUNCTION: u8 = 0x12;
const DT_NULL: usize = 0;
const DT_NEEDED: usize = 1;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_STRSZ: usize = 10;
const DT_SYMENT: usize = 11;
const SEGMENTS: usize = 3;
const DYNAMIC_TAGS: usize = 7;

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
struct FileHeader {
    identity: [u8; 16],
    kind: u16,
    machine: u16,
    version: u32,
    entry: usize,
    segments_at: usize,
    sections_at: usize,
    flags: u32,
    header_size: u16,
    segment_size: u16,
    segments: u16,
    sections: [u16; 3],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct SegmentHeader {
    kind: u32,
    rights: u32,
    /// In the file, in memory and in physical memory.
    start: [usize; 3],
    /// In the file and in memory.
    len: [usize; 2],
    align: usize,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Symbol {
    name: u32,
    kind: u8,
    visibility: u8,
    section: u16,
    address: usize,
    size: usize,
}

/// Loads `library` with `exports` in its scope. The result finds the library's symbols, and keeps it loaded.
///
/// # Safety
///
/// The library's initialisers are sound, and each export has the type that the library expects.
pub unsafe fn load(library: &CStr, exports: &[Export]) -> Result<Library, OpenError> {
    let failed = |error| Error::os("preparing to load a provider library (it needs /proc and memfd_create)", error);
    let file = store(&image(&own_header().map_err(failed)?, library, exports)).map_err(failed)?;
    let path = unused_path(&file).map_err(failed)?;
    let library = library.to_string_lossy().into_owned();
    // SAFETY: the stub has no code, and the caller vouches for the library's.
    let loaded = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map_err(|error| {
        // The loader gives its cause only as text, and a lack of descriptors must not read as a missing file.
        if let Err(error) = file.try_clone() {
            return Error::os("loading a provider library", error).into();
        }
        let detail = error.to_string();
        let detail = detail.strip_prefix(&format!("{library}: ")).unwrap_or(&detail).into();
        OpenError::LibraryMissing { library: library.clone(), detail }
    })?;
    for (name, function) in exports {
        // SAFETY: the symbol is only compared.
        let found = unsafe { loaded.get::<*const c_void>(name.to_bytes_with_nul()) };
        if !found.is_ok_and(|found| *found == *function) {
            let why = "this system's loader moves absolute symbols; provider libraries need glibc 2.28 or later";
            return Err(OpenError::Unsupported { name: library, why: why.into() });
        }
    }
    Ok(loaded)
}

/// The header of the object that this code is in, which tells the processor and its conventions.
fn own_header() -> io::Result<FileHeader> {
    // SAFETY: `dladdr` fills in the zeroed structure, and an object's base address is that of its header.
    unsafe {
        let mut this: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(own_header as *const c_void, &mut this) == 0 {
            return Err(io::Error::other("a statically linked program cannot load libraries"));
        }
        Ok(this.dli_fbase.cast::<FileHeader>().read())
    }
}

fn image(model: &FileHeader, needed: &CStr, exports: &[Export]) -> Vec<u8> {
    let mut strings = [b"\0", needed.to_bytes_with_nul()].concat();
    let mut symbols = vec![Symbol::default()];
    for (name, function) in exports {
        let (name_at, address) = (strings.len() as u32, function.expose_provenance());
        symbols.push(Symbol { name: name_at, kind: GLOBAL_FUNCTION, section: SHN_ABS, address, ..Symbol::default() });
        strings.extend(name.to_bytes_with_nul());
    }
    // One bucket, whose chain runs from the last symbol down to the empty one.
    let count = symbols.len() as u32;
    let hash: Vec<u32> = [1, count, count - 1].into_iter().chain((0..count).map(|at| at.saturating_sub(1))).collect();

    let dynamic_at = size_of::<FileHeader>() + SEGMENTS * size_of::<SegmentHeader>();
    let symbols_at = dynamic_at + size_of::<[[usize; 2]; DYNAMIC_TAGS]>();
    let hash_at = symbols_at + symbols.as_bytes().len();
    let strings_at = hash_at + hash.as_bytes().len();
    let dynamic: [_; DYNAMIC_TAGS] = [
        [DT_NEEDED, 1],
        [DT_HASH, hash_at],
        [DT_STRTAB, strings_at],
        [DT_STRSZ, strings.len()],
        [DT_SYMTAB, symbols_at],
        [DT_SYMENT, size_of::<Symbol>()],
        [DT_NULL, 0],
    ];
    // SAFETY: the call only reads a setting.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let rights = libc::PF_R | libc::PF_W;
    let segment = |kind, start, len, align| SegmentHeader { kind, rights, start: [start; 3], len: [len; 2], align };
    let segments: [_; SEGMENTS] = [
        segment(libc::PT_LOAD, 0, strings_at + strings.len(), page_size),
        segment(libc::PT_DYNAMIC, dynamic_at, symbols_at - dynamic_at, align_of::<usize>()),
        // Without this one, the loader makes every stack in the process executable.
        segment(libc::PT_GNU_STACK, 0, 0, 0),
    ];
    let header = FileHeader {
        kind: libc::ET_DYN,
        entry: 0,
        segments_at: size_of::<FileHeader>(),
        segments: SEGMENTS as u16,
        sections_at: 0,
        sections: [0; 3],
        ..*model
    };
    [header.as_bytes(), segments.as_bytes(), dynamic.as_bytes(), symbols.as_bytes(), hash.as_bytes(), &strings].concat()
}

fn store(image: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("udapl-registry", MemfdFlags::CLOEXEC)?);
    file.write_all(image)?;
    Ok(file)
}

/// A path to `file` under which nothing is loaded. The loader knows objects by path, and descriptors are reused.
fn unused_path(file: &File) -> io::Result<String> {
    // A debugger opens the path too, and `self` would lead it to a descriptor of its own.
    let mut folder = format!("/proc/{}/fd/", fs::read_link("/proc/self")?.display());
    loop {
        // The plain spelling is left to the program, which may load something of its own that way.
        folder.push_str("./");
        let path = format!("{folder}{}", file.as_raw_fd());
        // SAFETY: `RTLD_NOLOAD` runs no code.
        if unsafe { Library::open(Some(&path), RTLD_NOW | libc::RTLD_NOLOAD) }.is_err() {
            return Ok(path);
        }
    }
}
