//! One line of dat.conf.

use std::fmt;

use super::fields::{self, quote, quote_if_needed};

const FIELDS: usize = 8;
/// The C interface keeps a name and its terminator in 256 bytes.
const MAX_NAME_BYTES: usize = 255;

/// A name for an adapter, and how to open it. It prints as a line of dat.conf.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The name that programs open.
    pub name: String,
    /// The interface that the provider implements.
    pub api: Api,
    /// Whether the line says `threadsafe`. Our providers are thread-safe either way.
    pub thread_safe: bool,
    /// Whether the line says `default`.
    pub default: bool,
    /// The provider: `builtin:<provider>`, the name of one of the original libraries, or a library to load.
    pub library: String,
    /// The provider's own version, such as `dapl.2.0`.
    pub provider_version: String,
    /// The text for the provider, as written.
    pub parameters: String,
    /// The last field, which has no meaning here.
    pub platform: String,
    /// Where the entry stands in its file, counted from 1; 0 if it comes from no file.
    pub line: usize,
}

/// A version of the DAT interface. It prints as in dat.conf: `u2.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Api {
    /// Whether it is the kernel's interface (`k`), not that of programs (`u`).
    pub kernel: bool,
    /// The major version.
    pub major: u32,
    /// The minor version.
    pub minor: u32,
}

/// Why a line is not an entry.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LineError {
    /// A quote is opened and not closed.
    #[error("unclosed quote; end the field with \" on the same line")]
    UnclosedQuote,
    /// A field starts with a single or typographic quote.
    #[error("a field starts with {0}; quote it with plain \" instead")]
    WrongQuote(char),
    /// A field holds a control character, or bytes in another encoding.
    #[error("a field holds U+{:04X}, which is not text; save the file as UTF-8", u32::from(*.0))]
    NotText(char),
    /// The line has this many fields, fewer than eight.
    #[error("too few fields: {0} of {FIELDS}; keep an entry on one line, and write an empty field as \"\"")]
    TooFewFields(usize),
    /// The line has this many fields, more than eight.
    #[error("too many fields: {0} for {FIELDS}; put a field that holds blanks in quotes, and # before a comment")]
    TooManyFields(usize),
    /// The name has this many bytes: none, or more than 255.
    #[error("the name has {0} bytes; it needs 1 to {MAX_NAME_BYTES}")]
    NameLength(usize),
    /// A field has none of its permitted forms.
    #[error("field {field} is {found:?}; expected {expected}")]
    BadField {
        /// Which field, counted from 1.
        field: usize,
        /// What it holds.
        found: String,
        /// What it may hold.
        expected: &'static str,
    },
}

impl Api {
    /// `u2.0`, the interface that this library implements.
    pub const USER_2_0: Self = Self { kernel: false, major: 2, minor: 0 };

    fn parse(text: &str) -> Option<Self> {
        let (kind, version) = text.split_at_checked(1)?;
        let kernel = keyword(kind, "k", "u")?;
        let (major, minor) = version.split_once('.')?;
        Some(Self { kernel, major: major.parse().ok()?, minor: minor.parse().ok()? })
    }
}

impl Entry {
    /// An entry for DAT 2.0 that comes from no file.
    pub fn new(name: impl Into<String>, library: impl Into<String>, parameters: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            api: Api::USER_2_0,
            // Programs built with the standard headers ask for this, and the original library matches it exactly.
            thread_safe: false,
            default: true,
            library: library.into(),
            provider_version: "udapl.1.0".into(),
            parameters: parameters.into(),
            platform: String::new(),
            line: 0,
        }
    }

    /// Gives `None` for a comment or an empty line.
    pub(super) fn parse(text: &str, line: usize) -> Result<Option<Self>, LineError> {
        let [name, api, threads, default, library, provider_version, parameters, platform] =
            match <[String; FIELDS]>::try_from(fields::split(text)?) {
                Ok(fields) => fields,
                Err(fields) if fields.is_empty() => return Ok(None),
                Err(fields) if fields.len() < FIELDS => return Err(LineError::TooFewFields(fields.len())),
                Err(fields) => return Err(LineError::TooManyFields(fields.len())),
            };
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Err(LineError::NameLength(name.len()));
        }
        let bad = |field, found, expected| LineError::BadField { field, found, expected };
        let api = Api::parse(&api).ok_or_else(|| bad(2, api, "an API version such as u2.0"))?;
        let thread_safe = keyword(&threads, "threadsafe", "nonthreadsafe")
            .ok_or_else(|| bad(3, threads, "threadsafe or nonthreadsafe"))?;
        let default =
            keyword(&default, "default", "nondefault").ok_or_else(|| bad(4, default, "default or nondefault"))?;
        if library.trim().is_empty() {
            return Err(bad(5, library, "a library, or builtin:<provider>"));
        }
        if !is_provider_version(&provider_version) {
            return Err(bad(6, provider_version, "a provider version such as dapl.2.0"));
        }
        Ok(Some(Self { name, api, thread_safe, default, library, provider_version, parameters, platform, line }))
    }

    pub(super) fn is_usable(&self) -> bool {
        self.api == Api::USER_2_0 && self.default
    }
}

/// Tells which of two keywords `text` starts with, in any letter case. The original ignores what follows too.
fn keyword(text: &str, yes: &str, no: &str) -> Option<bool> {
    let starts_with = |word: &str| text.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word));
    if starts_with(yes) { Some(true) } else { starts_with(no).then_some(false) }
}

fn is_provider_version(text: &str) -> bool {
    let mut parts = text.rsplitn(3, '.');
    parts.by_ref().take(2).all(|number| number.parse::<u32>().is_ok()) && parts.next().is_some()
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}.{}", if self.kernel { 'k' } else { 'u' }, self.major, self.minor)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {} {} {} {} {} {} {}",
            quote_if_needed(&self.name),
            self.api,
            if self.thread_safe { "threadsafe" } else { "nonthreadsafe" },
            if self.default { "default" } else { "nondefault" },
            quote_if_needed(&self.library),
            quote_if_needed(&self.provider_version),
            quote(&self.parameters),
            quote(&self.platform),
        )
    }
}
