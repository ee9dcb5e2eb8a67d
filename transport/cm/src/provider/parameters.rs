//! An adapter's parameters: `mlx5_0 1 gid=3` in dat.conf, or `mlx5_0:1:gid=3` in a name.

use dat_core::OpenError;

/// Which port to open, and how.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameters {
    /// The device; with none, the first that is found.
    pub device: Option<String>,
    /// Its port, from 1.
    pub port: u8,
    /// `gid=INDEX`: the only GID to use.
    pub gid: Option<u8>,
    /// The provider's own words that were given.
    pub flags: Vec<&'static str>,
}

impl Parameters {
    /// Reads `text`, which may hold any of the provider's `flags`.
    pub fn parse(text: &str, flags: &[&'static str]) -> Result<Parameters, OpenError> {
        Parameters::read(text, flags).ok_or_else(|| OpenError::BadParameters {
            given: text.into(),
            expected: flags.iter().fold("DEVICE [PORT] [gid=INDEX]".into(), |form, flag| format!("{form} [{flag}]")),
        })
    }

    fn read(text: &str, flags: &[&'static str]) -> Option<Parameters> {
        let mut words = text.split([' ', '\t', ':']).filter(|word| !word.is_empty()).peekable();
        let mut parameters = Parameters { device: words.next().map(Into::into), port: 1, gid: None, flags: Vec::new() };
        if let Some(port) = words.next_if(|word| word.starts_with(|first: char| first.is_ascii_digit())) {
            parameters.port = port.parse().ok()?;
        }
        for word in words {
            match word.strip_prefix("gid=") {
                Some(index) => parameters.gid = Some(index.parse().ok()?),
                None => parameters.flags.push(flags.iter().find(|flag| **flag == word)?),
            }
        }
        Some(parameters)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_spellings_mean_the_same() {
        let expected = Parameters { device: Some("mlx5_0".into()), port: 2, gid: Some(3), flags: vec!["fabric"] };
        for text in ["mlx5_0 2 gid=3 fabric", "mlx5_0:2:fabric:gid=3"] {
            assert_eq!(Parameters::parse(text, &["fabric"]).unwrap(), expected);
        }
        assert_eq!(Parameters::parse("rxe0", &[]).unwrap().port, 1);
        assert_eq!(Parameters::parse("", &[]).unwrap().device, None);
    }

    #[test]
    fn a_bad_word_gives_the_accepted_form() {
        for text in ["rxe0 256", "rxe0 1 gid=x", "rxe0 1 fabric", "rxe0 one"] {
            let message = Parameters::parse(text, &[]).unwrap_err().to_string();
            assert!(message.contains(text) && message.contains("DEVICE [PORT] [gid=INDEX]"), "{message}");
        }
    }
}
