//! The dat.conf file, which gives names to adapters.
//!
//! ```
//! use udapl::conf::DatConf;
//!
//! let conf = DatConf::parse("example.conf", br#"local u2.0 nonthreadsafe default builtin:shm udapl.1.0 "" """#);
//! assert_eq!(conf.names(), ["local"]);
//! assert!(conf.warnings().is_empty());
//! ```

mod entry;
mod fields;
mod text;

use std::collections::HashSet;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::{Error, OpenError};

pub use entry::{Api, Entry, LineError};

const OVERRIDE_VARIABLE: &str = "DAT_OVERRIDE";
const SYSTEM_FILES: &[&str] =
    if cfg!(windows) { &[r"C:\DAT\dat.conf"] } else { &["/etc/dat.conf", "/etc/rdma/dat.conf"] };
/// `DAT_OVERRIDE` names it in order to have no file read.
const NULL_DEVICE: &str = if cfg!(windows) { "NUL" } else { "/dev/null" };
const MAX_FILE_BYTES: u64 = 1 << 20;

/// What one dat.conf file says. The default is the absence of a file.
#[derive(Clone, Debug, Default)]
pub struct DatConf {
    path: Option<PathBuf>,
    entries: Vec<Entry>,
    warnings: Vec<Warning>,
}

/// A line that was skipped. The other lines are unaffected.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Warning {
    /// The file.
    pub path: PathBuf,
    /// The line, counted from 1.
    pub line: usize,
    /// What is wrong with it.
    pub cause: LineError,
    /// The line's first word, which is probably the name that it was meant to give.
    pub(crate) name: String,
}

/// Why a file could not be read at all.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {}", path.display(), self.why())]
#[non_exhaustive]
pub struct ReadError {
    /// The file.
    pub path: PathBuf,
    /// Whether `$DAT_OVERRIDE` named it.
    pub from_override: bool,
    /// What went wrong.
    pub cause: io::Error,
}

impl DatConf {
    /// Reads this host's file: `$DAT_OVERRIDE`, else `/etc/dat.conf`, else `/etc/rdma/dat.conf`. Windows has
    /// `C:\DAT\dat.conf` in place of the last two.
    ///
    /// A host with none of them has no entries. A `$DAT_OVERRIDE` that names no file is an error.
    pub fn load() -> Result<Self, ReadError> {
        match Self::override_path() {
            Some(path) => Self::read(path).map_err(|error| ReadError { from_override: true, ..error }),
            None => Self::read_first(SYSTEM_FILES),
        }
    }

    /// The file that `$DAT_OVERRIDE` names. A program that is set-uid or set-gid, or has file capabilities, has none: the
    /// file names libraries to load, and so would let its caller run any code with its privilege.
    pub fn override_path() -> Option<PathBuf> {
        dat_core::provider::trusted_variable(OVERRIDE_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    fn read_first(paths: &[impl AsRef<Path>]) -> Result<Self, ReadError> {
        paths.iter().find(|path| path.as_ref().exists()).map_or_else(|| Ok(Self::default()), Self::read)
    }

    /// Reads the file at `path`, which may hold up to 1 MiB.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        let path = path.as_ref();
        match read_bounded(path) {
            Ok(bytes) => Ok(Self::parse(path, &bytes)),
            Err(cause) => Err(ReadError { path: path.into(), from_override: false, cause }),
        }
    }

    /// Interprets the contents of a file. `path` only labels the messages.
    pub fn parse(path: impl Into<PathBuf>, bytes: &[u8]) -> Self {
        let path = path.into();
        let (mut entries, mut warnings) = (Vec::new(), Vec::new());
        for (line, text) in (1..).zip(text::lines(&text::decode(bytes))) {
            match Entry::parse(text, line) {
                Ok(entry) => entries.extend(entry),
                Err(cause) => {
                    warnings.push(Warning { path: path.clone(), line, cause, name: fields::first_word(text).into() })
                }
            }
        }
        Self { path: Some(path), entries, warnings }
    }

    /// The file that was read, if there was one.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The entries that can be opened, in the file's order. Entries of one name are fallbacks for each other.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.is_usable())
    }

    /// The well-formed entries that cannot be opened, being for another API or marked `nondefault`.
    pub fn ignored(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| !entry.is_usable())
    }

    /// The distinct names of the [entries](Self::entries), in the file's order.
    pub fn names(&self) -> Vec<&str> {
        let mut seen = HashSet::new();
        self.entries().map(|entry| entry.name.as_str()).filter(|name| seen.insert(*name)).collect()
    }

    /// The lines that were skipped.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }
}

impl ReadError {
    fn why(&self) -> String {
        format!("{}{}", self.cause, if self.from_override { "; correct DAT_OVERRIDE, or unset it" } else { "" })
    }
}

impl From<ReadError> for OpenError {
    fn from(error: ReadError) -> Self {
        let (path, why) = (error.path.display().to_string(), error.why());
        match Error::os("reading dat.conf", error.cause) {
            // The file is not at fault.
            exhausted @ Error::Exhausted { .. } => exhausted.into(),
            _ => Self::BadConfig { path, why },
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}: {}", self.path.display(), self.line, self.cause)
    }
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    if path == Path::new(NULL_DEVICE) || (cfg!(windows) && path.as_os_str().eq_ignore_ascii_case(NULL_DEVICE)) {
        return Ok(Vec::new());
    }
    // A pipe or a terminal could block for ever, and would be empty at the next reading.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is larger than the limit of 1 MiB"));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_want_of_memory_is_not_blamed_on_the_file() {
        let error =
            ReadError { path: "dat.conf".into(), from_override: true, cause: io::ErrorKind::OutOfMemory.into() };
        assert!(matches!(error.into(), OpenError::Other(Error::Exhausted { .. })));
    }

    #[test]
    fn the_first_system_file_that_exists_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let paths = [folder.path().join("first"), folder.path().join("second")];
        assert_eq!(DatConf::read_first(&paths).unwrap().path(), None);
        for path in paths.iter().rev() {
            fs::write(path, "").unwrap();
            assert_eq!(DatConf::read_first(&paths).unwrap().path(), Some(path.as_path()));
        }
    }
}
